"""Treats plain and sharded tensors alike. A shard is a run of rows along the first dimension."""

import math

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset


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
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Copies this rank's part of the whole `value` into `tensor`."""
    part, mine = local_part(tensor), local_range(tensor)
    part.copy_(value.flatten()[mine.start : mine.stop].view(part.shape))
