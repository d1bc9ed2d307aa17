"""Context parallelism: each rank of a group takes a run of a packed row's tokens.

Only attention needs the other tokens. There the ranks trade their tokens of all heads for all tokens of their heads,
attend, and trade back, as DeepSpeed-Ulysses does.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tunebook.model.runtime import runtime_of
from tunebook.vlm.inputs.images import SplitImages
from tunebook.vlm.parallel.collectives import Exchange, Sum


@dataclass(frozen=True)
class Context:
    """The ranks that share their rows."""

    group: Any
    rank: int  # in the group
    split_pictures: SplitImages

    def own_tokens(self, count: int) -> range:
        """Of a row with so many. It is padded, so that all ranks have as many."""
        share = math.ceil(count / self.group.size())
        return range(self.rank * share, (self.rank + 1) * share)

    def padding(self, count: int) -> int:
        return -count % self.group.size()

    def join(self, values: torch.Tensor, places: torch.Tensor, count: int) -> torch.Tensor:
        """On every rank, `count` values, of which this rank has those at `places`."""
        total: torch.Tensor = Sum.apply(
            values.new_zeros(count, *values.shape[1:]).index_copy(0, places, values), self.group
        )
        return total


def context_of(model: nn.Module) -> Context | None:
    return runtime_of(model).context


def attend_across_ranks(
    group: Any,
    attend: Callable[..., torch.Tensor],
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: list[int],
    **kwargs: Any,
) -> torch.Tensor:
    """Takes [1, heads, own tokens, D] and returns [1, own tokens, heads, D]. `lengths` are those of the whole row."""
    size, own = group.size(), query.shape[2]

    def trade(states: torch.Tensor) -> torch.Tensor:
        """[ranks x own tokens, own heads, D], by the rank that they go to and then by the one that they came from."""
        return Exchange.apply(states.flatten(1), [own] * size, [own] * size, group).view(states.shape)

    def own_heads(states: torch.Tensor) -> torch.Tensor:
        if (repeats := size // math.gcd(size, states.shape[1])) > 1:  # fewer key heads than ranks
            states = states.repeat_interleave(repeats, dim=1)
        return trade(states[0].unflatten(0, (size, -1)).transpose(1, 2).flatten(0, 1)).transpose(0, 1)[None]

    query, key, value = map(own_heads, (query, key, value))
    output = attend(module, query, key, value, lengths, **kwargs)
    return trade(output[0]).unflatten(0, (size, own)).transpose(0, 1).flatten(1, 2)[None]
