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


class _Wrapper(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[tuple[Place, torch.Tensor]] = []
        self.size = 0

    def persistent_id(self, item: object) -> Place | None:
        if not isinstance(item, torch.Tensor):
            return None
        place = self.size, item.dtype, item.shape
        self.tensors.append((place, item))
        self.size += item.nbytes + -item.nbytes % ALIGNMENT
        return place


class _Unwrapper(pickle.Unpickler):
    def __init__(self, rest: bytes, block: torch.Tensor) -> None:
        super().__init__(io.BytesIO(rest))
        self._block = block

    def persistent_load(self, place: Place) -> torch.Tensor:
        return _view(self._block, place)


def wrap(value: object) -> tuple[bytes, torch.Tensor]:
    wrapper = _Wrapper(rest := io.BytesIO())
    wrapper.dump(value)
    block = torch.empty(wrapper.size, dtype=torch.uint8).share_memory_()
    for place, tensor in wrapper.tensors:
        _view(block, place).copy_(tensor)
    return rest.getvalue(), block


def unwrap(rest: bytes, block: torch.Tensor) -> Any:
    """The tensors are views of the block, so they are pinned if it is."""
    return _Unwrapper(rest, block).load()
