"""Copies of weights in oneDNN's own layout, for the many small products of generation on a CPU.

oneDNN otherwise rearranges a weight in every call, which for a few rows takes as long as the product.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

USUAL_ROWS = 8

in_use: ContextVar["BlockedWeights | None"] = ContextVar("blocked weights", default=None)


class BlockedWeights:
    """A matrix is copied at its first use, while there is `room`. The weights must neither change nor move."""

    def __init__(self, weights: Iterable[torch.Tensor], room: float) -> None:
        dtypes = [torch.float32, *[torch.bfloat16] * torch.ops.mkldnn._is_mkldnn_bf16_supported()]
        usable = (weight.detach() for weight in weights if weight.dtype in dtypes and weight.is_contiguous())
        matrices = (each for weight in usable if weight.ndim in (2, 3) for each in weight.view(-1, *weight.shape[-2:]))
        self._plain, self._room = {_key(matrix): matrix for matrix in matrices}, room
        self._blocked: dict[object, torch.Tensor] = {}

    @contextmanager
    def used(self) -> Iterator[None]:
        """For passes without gradients."""
        before = in_use.set(self)
        try:
            yield
        finally:
            in_use.reset(before)

    def product(self, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        """rows [..., in] times weight [out, in] transposed. None if it has no copy of that weight."""
        if (blocked := self._blocked.get(key := _key(weight))) is None:
            if key not in self._plain or weight.nbytes > self._room:
                return None
            self._blocked[key] = blocked = torch.ops.mkldnn._reorder_linear_weight(self._plain[key], USUAL_ROWS)
            self._room -= weight.nbytes
        return torch.ops.mkldnn._linear_pointwise(rows, blocked, bias, "none", [], "")


def _key(matrix: torch.Tensor) -> object:
    """An expert's matrix is a new view in each call."""
    return matrix.data_ptr(), matrix.shape, matrix.stride()
