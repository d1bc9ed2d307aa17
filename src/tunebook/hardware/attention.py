"""Attention from the products in `products.py`, for a strip of one head's queries at a time.

torch's fused kernel for CPUs multiplies with MKL, and is no faster in 16 bits.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product as pairs
from typing import Any

import torch

from tunebook.hardware.products import is_plain_on_cpu, onednn_product, prefers_onednn

FEWEST_KEYS, QUERIES_AT_ONCE = 1024, 512

# Adds a bias to a strip's scores [queries, keys] in place, given the sample, the head and the queries.
AddBias = Callable[[torch.Tensor, tuple[int, int, slice]], object]


@cache
def _has_slow_kernel() -> bool:
    """With AVX2 alone, MKL is close enough to oneDNN for the fusion to make up for it."""
    return prefers_onednn() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits_strips(key: torch.Tensor) -> bool:
    """Whether `attend_in_strips` is faster than SDPA for these keys [B, heads, T, D]."""
    return key.shape[2] >= FEWEST_KEYS and _has_slow_kernel() and is_plain_on_cpu(key)


def strip_bytes(key: torch.Tensor) -> int:
    """For a plan: the scores of one strip, if this CPU would attend to these keys in strips."""
    return QUERIES_AT_ONCE * key.shape[2] * torch.float32.itemsize * _has_slow_kernel() * (key.shape[2] >= FEWEST_KEYS)


def attend_in_strips(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    scale: float,
    causal: bool = False,
    add_bias: AddBias | None = None,
) -> torch.Tensor:
    """Self-attention on [B, heads, T, D], computed in fp32. Heads may share keys. A bias gets no gradient."""
    states = (each.float().contiguous() for each in (query.float() * scale, key, value))
    return _Attention.apply(*states, causal, add_bias).to(query.dtype)


def _strips(query: torch.Tensor, key: torch.Tensor, causal: bool, add_bias: AddBias | None) -> Iterator[Any]:
    """The places of each strip's queries and keys, and its probabilities."""
    samples, heads, length, _ = query.shape
    future = torch.full((QUERIES_AT_ONCE, QUERIES_AT_ONCE), -torch.inf).triu(1)
    for sample, head, start in pairs(range(samples), range(heads), range(0, length, QUERIES_AT_ONCE)):
        end = min(start + QUERIES_AT_ONCE, length)
        queries, keys = (
            (sample, head, slice(start, end)),
            (sample, head * key.shape[1] // heads, slice(end if causal else None)),
        )
        scores = onednn_product(query[queries], key[keys])
        if add_bias:
            add_bias(scores, queries)
        if causal:
            scores[:, start:] += future[: end - start, : end - start]
        yield queries, keys, torch.softmax(scores, dim=1, out=scores)


class _Attention(torch.autograd.Function):
    """The backward pass forms the probabilities again."""

    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, causal: bool, add_bias: AddBias | None
    ) -> torch.Tensor:
        output = query.new_empty(*query.shape[:3], value.shape[3])
        for queries, keys, probabilities in _strips(query, key, causal, add_bias):
            output[queries] = onednn_product(probabilities, value[keys].T)
        ctx.save_for_backward(query, key, value, output)
        ctx.options = causal, add_bias
        return output

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (query, key, value, output), gradient = ctx.saved_tensors, output_grads[0].contiguous()
        query_grad, key_grad, value_grad = map(torch.zeros_like, (query, key, value))
        means = (gradient * output).sum(dim=3, keepdim=True)  # of the probabilities' gradient, under the probabilities
        for queries, keys, probabilities in _strips(query, key, *ctx.options):
            scores_grad = onednn_product(gradient[queries], value[keys]).sub_(means[queries]).mul_(probabilities)
            query_grad[queries] = onednn_product(scores_grad, key[keys].T)
            key_grad[keys] += onednn_product(query[queries].T, scores_grad.T).T
            value_grad[keys] += onednn_product(gradient[queries].T, probabilities.T).T
        return query_grad, key_grad, value_grad, None, None
