"""Runs a model alike whether it is plain, has fp32 masters, is replicated with DDP or is sharded with FSDP2."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from tunebook.core.dtype import autocast
from tunebook.hardware import ranks
from tunebook.model.runtime import runtime_of


def compute_device(model: nn.Module) -> torch.device:
    """Where inputs go. Under CPU offload only the buffers are there."""
    return next(chain(model.buffers(), model.parameters())).device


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
    casts_its_weights = isinstance(model, FSDPModule) or runtime_of(model).masters
    return nullcontext() if casts_its_weights else autocast(device, dtype)


@contextmanager
def holding_weights(model: nn.Module) -> Iterator[None]:
    """For many forward passes with no update between them: weights are cast once, or gathered once where they fit."""
    masters, units = runtime_of(model).masters, runtime_of(model).gathered_for_evaluation
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
    try:
        with masters.held_cast() if masters else nullcontext():
            yield
    finally:
        for unit in units:
            unit.set_reshard_after_forward(True, recurse=False)
    reshard(model)
