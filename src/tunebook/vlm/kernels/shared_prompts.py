"""Attention for a packed row in which several answers follow one copy of their prompt."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def attend_after_prompts(
    borrowed: Sequence[int],
    plain: Callable[..., torch.Tensor],
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: list[int],
    **kwargs: Any,
) -> torch.Tensor:
    """Takes [1, heads, T, D] and returns [1, T, heads, D]. A segment is a whole sample, which goes to `plain`, or
    only an answer. That also sees the first tokens of the last whole one, as many as it has `borrowed`."""
    borrowed = [*borrowed, 0][: len(lengths)]  # Context parallelism may have added padding.
    queries, keys, values = parts = [states.split(lengths, dim=2) for states in (query, key, value)]
    whole = {place: lengths[place] for place, count in enumerate(borrowed) if not count}
    joined = (torch.cat([own[place] for place in whole], dim=2) for own in parts)
    outputs = dict(
        zip(whole, plain(module, *joined, [*whole.values()], **kwargs).split([*whole.values()], 1), strict=True)
    )
    for place, count in enumerate(borrowed):
        if not count:
            continue
        if place - 1 in whole:
            prompt = keys[place - 1][:, :, :count], values[place - 1][:, :, :count]
        seen = (torch.cat(pair, dim=2) for pair in zip(prompt, (keys[place], values[place]), strict=True))
        mask = query.new_ones(1, 1, lengths[place], count + lengths[place], dtype=torch.bool).tril(count)
        outputs[place] = sdpa_attention_forward(module, queries[place], *seen, mask, **kwargs)[0]
    return torch.cat([outputs[place] for place in range(len(lengths))], dim=1)
