"""Spreads a large model over the ranks with FSDP2. One device does without it."""

import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.torch_version import TorchVersion
from torch.utils.module_tracker import ModuleTracker

from tunebook.core.errors import InputError
from tunebook.hardware import ranks
from tunebook.model.experts import find_experts
from tunebook.model.masters import cast_masters
from tunebook.model.parameters import needs_fp32
from tunebook.model.runtime import runtime_of
from tunebook.settings.mesh import Mesh
from tunebook.vlm.inputs.images import SplitImages
from tunebook.vlm.kernels.packing import is_packing
from tunebook.vlm.parallel.context_parallel import Context
from tunebook.vlm.parallel.expert_parallel import split_experts


def shard(model: Any, units: Sequence[nn.Module], device: torch.device, dtype: torch.dtype, mesh: Mesh) -> None:
    """Makes `units`, inner ones first, and the root compute in `dtype`, with gradients in fp32."""
    all_experts = find_experts(model)
    mesh.require_possible(all_experts[0].module.num_experts if all_experts else 0)
    if mesh.cpu_offload and device.type == "mps":
        raise InputError("--cpu-offload needs FSDP2, which does not run on mps")
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    # Tied weights must share a unit, so they stay in the root.
    units = [unit for unit in units if all(uses[parameter] == 1 for parameter in unit.parameters())]
    if mesh.world_size > 1 or mesh.cpu_offload:
        _fully_shard(model, units, device, dtype, mesh)
    elif dtype != torch.float32:
        runtime_of(model).masters = cast_masters(model, units, dtype, _fp32_modules(model))


def spread_rows(model: Any, device: torch.device, mesh: Mesh, split_pictures: SplitImages) -> None:
    """Turns context parallelism on, if the mesh has it. Every rank must call this."""
    if mesh.cp_size == 1:
        return
    if not is_packing(model):
        raise InputError("--cp-size needs packed samples, which do not suit this model")
    by_row = _device_mesh(device, rows=mesh.world_size // mesh.cp_size, tokens=mesh.cp_size)
    runtime_of(model).context = Context(by_row.get_group("tokens"), by_row.get_local_rank("tokens"), split_pictures)


def _fully_shard(model: Any, units: Sequence[nn.Module], device: torch.device, dtype: torch.dtype, mesh: Mesh) -> None:
    ranks.start_process_group(device)
    # Vision encoders return views. That matters only to code that changes them in place, which transformers does not.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    left_whole: set[nn.Parameter] = set()
    resharding: list[nn.Module] = []

    def apply(module: nn.Module, over: DeviceMesh, compute_dtype: torch.dtype = dtype) -> None:
        # On a mesh of one rank, gathering would only copy.
        if mesh.frozen_whole or (over.size(over.ndim - 1) == 1 and not mesh.cpu_offload):
            left_whole.update(weight for weight in module.parameters() if not weight.requires_grad)
        if module is not model and left_whole.issuperset(module.parameters()):
            return
        if TorchVersion(torch.__version__) < "2.12" and any(
            not weight.is_floating_point() for weight in set(module.parameters()) - left_whole
        ):
            raise InputError("sharding 4-bit weights needs torch 2.12. Upgrade it, or add --frozen-weights whole")
        reshards = mesh.reshard_after_forward and module is not model
        resharding.extend([module] * reshards)
        fully_shard(
            module,
            mesh=over,
            # Inputs are not cast: rotary tables must reach the blocks in fp32.
            mp_policy=MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pin_memory=device.type != "cpu") if mesh.cpu_offload else OffloadPolicy(),
            reshard_after_forward=reshards,
            ignored_params=left_whole,
        )

    replicas = {"replicate": mesh.replicas} if mesh.replicas > 1 else {}
    if mesh.ep_size > 1:
        # It would advise on the two all-reduces of one number that the gradient norm takes.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
        by_expert = _device_mesh(device, **replicas, shard=mesh.shard_size // mesh.ep_size, experts=mesh.ep_size)
        split_experts(model, by_expert["experts"])
        for experts in find_experts(model):
            apply(experts.outermost, by_expert[(*replicas, "shard")])

    dense = _device_mesh(device, **replicas, shard=mesh.shard_size)
    for module in _fp32_modules(model) if dtype != torch.float32 else ():
        apply(module, dense, torch.float32)
    for module in [*units, model]:
        apply(module, dense)
    if TorchVersion(torch.__version__) < "2.10":
        for module in model.modules():
            if isinstance(module, FSDPModule):
                _stay_gathered_in_recomputation(module)
    if mesh.prefetch:
        _prefetch(model, mesh.prefetch)
    if mesh.gather_for_evaluation:
        runtime_of(model).gathered_for_evaluation = resharding


def _device_mesh(device: torch.device, **sizes: int) -> DeviceMesh:
    mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():
        ranks.lengthen_timeout(group)
    return mesh


def _stay_gathered_in_recomputation(unit: Any) -> None:
    """As torch does from 2.10. 2.9 gathers a layer's inner units a third time, and prefetches finished ones."""
    if (group := unit._get_fsdp_state()._fsdp_param_group) is None:
        return
    plain, tracker = group.post_forward, ModuleTracker()

    def post_forward(module: nn.Module, inputs: Any, output: Any) -> Any:
        if not tracker.is_bw:
            return plain(module, inputs, output)
        group._training_state = type(group._training_state).IDLE
        return output

    group.post_forward = post_forward


def _prefetch(model: nn.Module, depth: int) -> None:
    """Along each stack of layers, in both directions. A layer's inner units come with it."""
    for stack in (module for module in model.modules() if isinstance(module, nn.ModuleList)):
        layers = [[unit for unit in layer.modules() if isinstance(unit, FSDPModule)] for layer in stack]
        for number, layer in enumerate(stack):
            if isinstance(layer, FSDPModule):
                layer.set_modules_to_forward_prefetch([*chain(*layers[number + 1 :][:depth])])
                layer.set_modules_to_backward_prefetch([*chain(*layers[:number][::-1][:depth])])


def _fp32_modules(model: nn.Module) -> list[nn.Module]:
    owners = [name.rpartition(".")[0] for name, _ in model.named_parameters() if needs_fp32(model, name)]
    return [model.get_submodule(owner) for owner in dict.fromkeys(owners)]
