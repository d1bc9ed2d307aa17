"""Spreads a model over the ranks: FSDP2 for large ones, DDP for small ones."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tunebook.core.hardware import ranks
from tunebook.core.hardware.dtype import autocast
from tunebook.core.model.parameters import needs_fp32


def shard(model: nn.Module, units: Sequence[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
    """Applies FSDP2 to `units`, inner ones first, and to the root, with compute in `dtype` and reduction in fp32.

    A single process is sharded too when it mixes precisions: autocast does not reach grouped matrix products.
    """
    if ranks.world_size() == 1 and (dtype == torch.float32 or device.type == "mps"):
        return
    ranks.start_process_group(device)
    mesh = init_device_mesh(device.type, (ranks.world_size(),))
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    # Tied weights must share a unit, so they stay in the root.
    untied_units = [unit for unit in units if all(uses[parameter] == 1 for parameter in unit.parameters())]
    fp32_units = _fp32_modules(model) if dtype != torch.float32 else []

    for unit in [*fp32_units, *untied_units, model]:
        # Inputs are not cast: rotary tables must reach the blocks in fp32.
        policy = MixedPrecisionPolicy(
            param_dtype=torch.float32 if unit in fp32_units else dtype,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,
        )
        fully_shard(unit, mesh=mesh, mp_policy=policy)


def _fp32_modules(model: nn.Module) -> list[nn.Module]:
    owners = [name.rpartition(".")[0] for name, _ in model.named_parameters() if needs_fp32(model, name)]
    return [model.get_submodule(owner) for owner in dict.fromkeys(owners)]


def reshard(model: nn.Module) -> None:
    """Puts the shards back after a forward pass that had no backward, which leaves the root gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def replicate(model: nn.Module) -> nn.Module:
    """The model to call in training: in DDP if there are several ranks. Evaluation calls the bare one."""
    if ranks.world_size() == 1:
        return model
    return DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)


def mixed_precision(model: nn.Module, device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """The context for a forward pass."""
    return nullcontext() if isinstance(model, FSDPModule) else autocast(device, dtype)
