"""Treats plain and sharded tensors alike. A shard is a run of rows along the first dimension."""

import math
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

T = TypeVar("T")


def from_each_rank(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """In rank order. Every rank must call this. It also works without a process group."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value, group=group)
    return values


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, sharing memory with `tensor` and outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_range(tensor: torch.Tensor) -> range:
    """The positions of this rank's elements in the flattened whole."""
    if not isinstance(tensor, DTensor):
        return range(tensor.numel())
    shape, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    start = offset[0] * math.prod(tensor.shape[1:])
    return range(start, start + math.prod(shape))


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """The whole tensor. If it is sharded, every rank must call this."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    if not tensor.is_cpu or not tensor.ndim:
        return tensor.full_tensor()
    # On gloo, the coalesced all-gather of `full_tensor` can corrupt the heap: torch's two threads for a group record
    # its long name without a lock. Adding zeros to bytes keeps every bit.
    flat, mine = torch.zeros(tensor.numel(), dtype=tensor.dtype), local_range(tensor)
    flat[mine.start : mine.stop] = tensor.to_local().flatten()
    for axis, placement in enumerate(tensor.placements):
        if not placement.is_replicate():
            dist.all_reduce(flat.view(torch.uint8), group=tensor.device_mesh.get_group(axis))
    return flat.view(tensor.shape)


def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Copies this rank's part of the whole `value` into `tensor`."""
    part, mine = local_part(tensor), local_range(tensor)
    part.copy_(value.flatten()[mine.start : mine.stop].view(part.shape))
