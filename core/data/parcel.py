"""Carries a value from a loader worker to its rank, with all its tensors in one block of shared memory.

On its own, torch opens a socket and a file for each tensor, which costs the training thread a millisecond each.
"""

import io
import pickle
from typing import Any

import torch

ALIGNMENT = 64

Place = tuple[int, torch.dtype, torch.Size]  # of a tensor in the block


def _view(block: torch.Tensor, place: Place) -> torch.Tensor:
    start, dtype, shape = place
    return block[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)


def wrap(value: object) -> tuple[bytes, torch.Tensor]:
    tensors: list[tuple[Place, torch.Tensor]] = []
    size = 0

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> Place | None:
            nonlocal size
            if not isinstance(item, torch.Tensor):
                return None
            place = size, item.dtype, item.shape
            tensors.append((place, item))
            size += item.nbytes + -item.nbytes % ALIGNMENT
            return place

    Pickler(rest := io.BytesIO()).dump(value)
    block = torch.empty(size, dtype=torch.uint8).share_memory_()
    for place, tensor in tensors:
        _view(block, place).copy_(tensor)
    return rest.getvalue(), block


def unwrap(rest: bytes, block: torch.Tensor) -> Any:
    """The tensors are views of the block, so they are pinned if it is."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: Place) -> torch.Tensor:
            return _view(block, place)

    return Unpickler(io.BytesIO(rest)).load()
