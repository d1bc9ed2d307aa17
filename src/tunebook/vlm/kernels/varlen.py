"""Attention over all segments of a packed row in one call, with the two kernels behind torch's SDPA on CUDA.

`torch.nn.attention.varlen` has other arguments in each release, lacks fp32, and may choose cuDNN, which plans anew for
each length. These operators are private, so each is compared with SDPA before its first use.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from tunebook.core.errors import log
from tunebook.hardware.memory import to_device

DEVICE_TYPE = "cuda"
TRIAL_LENGTHS = (70, 1, 129)
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # relative


class Segments(NamedTuple):
    lengths: tuple[int, ...]
    causal: bool
    scale: float | None = None
    dropout: float = 0.0


# Queries, keys, values and the result are [T, heads, D].
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Segments], torch.Tensor]


@lru_cache(maxsize=4)  # Every layer asks for the same.
def segment_bounds(lengths: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


def flash(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, row: Segments) -> torch.Tensor:
    """For 16 bits, from Ampere on."""
    bounds, longest = segment_bounds(row.lengths, query.device), max(row.lengths)
    return torch.ops.aten._flash_attention_forward(
        query, key, value, bounds, bounds, longest, longest, row.dropout, row.causal, False, scale=row.scale
    )[0]


def memory_efficient(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, row: Segments) -> torch.Tensor:
    """Also for fp32 and older GPUs. It cannot share keys between heads."""
    bounds, longest = segment_bounds(row.lengths, query.device), max(row.lengths)
    states = [each.repeat_interleave(query.shape[1] // each.shape[1], dim=1)[None] for each in (query, key, value)]
    has_backward = any(each.requires_grad for each in states)
    return torch.ops.aten._efficient_attention_forward(
        *states, None, bounds, bounds, longest, longest, row.dropout, int(row.causal), has_backward, scale=row.scale
    )[0][0]


@cache
def find_kernel(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int, causal: bool
) -> Kernel | None:
    """The first that gives SDPA's output and gradients for such heads."""
    if device.type != DEVICE_TYPE:
        return None
    generator = torch.Generator().manual_seed(0)
    shapes = [(sum(TRIAL_LENGTHS), count, width) for count in (heads, key_heads, key_heads, heads)]
    *states, weights = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)

    def results(kernel: Kernel, dtype: torch.dtype) -> Sequence[torch.Tensor]:
        query, key, value = inputs = [each.to(dtype, copy=True).requires_grad_() for each in states]
        output = kernel(query, key, value, Segments(TRIAL_LENGTHS, causal, scale=0.5 / width**0.5))
        return output, *torch.autograd.grad(output, inputs, weights.to(dtype))

    # Hooks of its own, since a block that is recomputed must not save these tensors the first time only.
    with torch.enable_grad(), saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        expected = results(_one_by_one, torch.float32)
        for kernel in (flash, memory_efficient):
            try:
                pairs = zip(results(kernel, dtype), expected, strict=True)
            except RuntimeError:  # not on this GPU, or not for these heads
                continue
            if all((found - right).norm() <= TOLERANCES[dtype] * right.norm() for found, right in pairs):
                return kernel
    log.warning("no kernel here takes a packed row at once, so attention runs sample by sample, which is slower")
    return None


def _one_by_one(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, row: Segments) -> torch.Tensor:
    attend = partial(functional.scaled_dot_product_attention, is_causal=row.causal, scale=row.scale, enable_gqa=True)
    segments = zip(*(each.transpose(0, 1).split([*row.lengths], dim=1) for each in (query, key, value)), strict=True)
    return torch.cat([attend(*segment) for segment in segments], dim=1).transpose(0, 1)
