"""The keys and values of the rows that are being written, each row in a slot of its own, and attention over them."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from tunebook.hardware.memory import runs_on_cpu, to_device

KEYS_MULTIPLE = 256  # An accelerator then meets few shapes.
# Takes the attention of packed samples, and then the arguments of `sdpa_by_segment`.
AttendThrough = Callable[..., torch.Tensor]


class Span(NamedTuple):
    """Some tokens of a packed row."""

    slot: int
    start: int  # in the slot
    tokens: int


class SlotCache:
    """Keys and values are [slots, key heads, length, D]. A layer gets its memory in its first pass, and keeps it."""

    def __init__(self, slots: int = 0, length: int = 0) -> None:
        self.slots, self.length = slots, length
        self.bytes_per_token: dict[nn.Module, int] = {}
        self._layers: dict[nn.Module, list[torch.Tensor]] = {}

    @property
    def nbytes(self) -> int:
        return self.slots * self.length * sum(self.bytes_per_token.values())

    def copy(self, source: int, target: int, tokens: int) -> None:
        for layer in self._layers.values():
            for states in layer:
                states[target, :, :tokens] = states[source, :, :tokens]

    def filling(self, prompts: dict[int, Span]) -> AttendThrough:
        """For a pass over whole samples. It keeps the `prompts` among them, given by their place in the row."""

        def attend(plain: Any, module: nn.Module, query: Any, key: Any, value: Any, lengths: Any, **kwargs: Any) -> Any:
            starts = [0, *accumulate(lengths)]
            for kept, new in zip(self._layer(module, key, value), (key, value), strict=True):
                for place, (slot, _, tokens) in prompts.items():
                    kept[slot, :, :tokens] = new[0].narrow(1, starts[place], tokens)
            return plain(module, query, key, value, lengths, **kwargs)

        return attend

    def continuing(self, spans: Sequence[Span], device: torch.device) -> AttendThrough:
        """For a pass in which each span follows what its slot has. Any further tokens in the row are padding."""
        homes = [(span.slot, span.start + offset) for span in spans for offset in range(span.tokens)]
        slots, places = to_device(torch.tensor(homes, dtype=torch.long).view(-1, 2).T, device)
        attention = partial(_one_by_one, spans) if runs_on_cpu(slots) else _Together(spans, self.length, device)

        def attend(_plain: Any, module: nn.Module, query: Any, key: Any, value: Any, _lengths: Any, **more: Any) -> Any:
            keys, values = self._layer(module, key, value)
            (_, heads, count, _), own = query.shape, len(homes)
            if not own:
                return query.new_zeros(1, count, heads, value.shape[3])
            keys[slots, :, places] = key[0, :, :own].transpose(0, 1).to(keys.dtype)
            values[slots, :, places] = value[0, :, :own].transpose(0, 1)
            # The heads that share keys become further queries, so that those keys are read once.
            queries = query[0, :, :own].unflatten(0, (key.shape[1], -1)).transpose(1, 2).to(keys.dtype)
            output = attention(queries, keys, values, more.get("scaling")).reshape(1, own, heads, -1)
            return functional.pad(output, (0, 0, 0, 0, 0, count - own)) if count > own else output

        return attend

    def _layer(self, module: nn.Module, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        if module not in self._layers:
            # A CPU reads only what was written, and takes memory only for that. A mask would not hide a NaN.
            allocate = value.new_empty if runs_on_cpu(value) else value.new_zeros
            self._layers[module] = [
                allocate(self.slots, new.shape[1], self.length, new.shape[3]) for new in (key, value)
            ]
            self.bytes_per_token[module] = key.shape[1] * (key.shape[3] + value.shape[3]) * value.itemsize
        return self._layers[module]


def _one_by_one(
    spans: Sequence[Span], queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """[T, key heads, group, D] from queries [key heads, T, group, D]. For a CPU, since it reads no padding."""
    group, outputs = queries.shape[2], []
    by_span = queries.flatten(1, 2)[None].split([span.tokens * group for span in spans], dim=2)
    for (slot, start, tokens), own in zip(spans, by_span, strict=True):
        seen = slice(slot, slot + 1), slice(None), slice(start + tokens)
        last_seen = torch.arange(start, start + tokens).repeat_interleave(group) if tokens > 1 else None
        mask = None if last_seen is None else torch.arange(start + tokens) <= last_seen[:, None]
        outputs.append(functional.scaled_dot_product_attention(own, keys[seen], values[seen], mask, scale=scale))
    return torch.cat(outputs, dim=2)[0].unflatten(1, (-1, group)).transpose(0, 1)


class _Together:
    """`_one_by_one` in one call, over all slots up to the last one in use."""

    def __init__(self, spans: Sequence[Span], length: int, device: torch.device) -> None:
        slots, width = (max(values, default=1) for values in ([s.slot + 1 for s in spans], [s.tokens for s in spans]))
        longest = max((span.start + span.tokens for span in spans), default=0)
        self._length = min(length, longest + -longest % KEYS_MULTIPLE)
        cells = [(span.slot * width + n, span.start + n) for span in spans for n in range(span.tokens)]
        self._cells, places = to_device(torch.tensor(cells, dtype=torch.long).view(-1, 2).T, device)
        # A cell without a token sees the first key, and its output is dropped.
        self._last_seen = places.new_zeros(slots * width).index_copy_(0, self._cells, places).view(slots, width)
        self._mask = cache(partial(_mask, self._last_seen, self._length))

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        (slots, width), (heads, _, group, _) = self._last_seen.shape, queries.shape
        grid = queries.new_zeros(heads, slots * width, *queries.shape[2:]).index_copy_(1, self._cells, queries)
        grid, seen = grid.view(heads, slots, width * group, -1).transpose(0, 1), (slice(slots), slice(None))
        states = keys[*seen, : self._length], values[*seen, : self._length]
        output = functional.scaled_dot_product_attention(grid, *states, self._mask(group), scale=scale)
        return output.unflatten(2, (width, group)).transpose(1, 2).flatten(0, 1).index_select(0, self._cells)


def _mask(last_seen: torch.Tensor, length: int, group: int) -> torch.Tensor:
    """[slots, 1, queries, keys]"""
    last_seen = last_seen[..., None].expand(-1, -1, group).flatten(1)
    return torch.arange(length, device=last_seen.device) <= last_seen[:, None, :, None]
