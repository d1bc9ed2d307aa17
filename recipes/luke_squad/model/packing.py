"""Runs LUKE on windows joined end to end, so that only attention sees any padding.

The rows are all windows' words, then all windows' entities.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers.models.luke.modeling_luke import LukeSelfAttention

from tunebook.hardware import to_device

SHORTEST_SHARE = 0.9  # of a grid's longest window


@dataclass(frozen=True)
class Grid:
    """Windows that attend in one call. A line has a window's words, padding, its entities, and padding."""

    is_filled: torch.Tensor  # [windows, L]
    word_columns: int


@dataclass(frozen=True)
class Packed:
    input_ids: torch.Tensor  # [W]
    position_ids: torch.Tensor  # [W]
    entity_ids: torch.Tensor  # [E]
    entity_position_ids: torch.Tensor  # [E, longest mention], padded with -1
    word_at: torch.Tensor  # [B, longest window], padded with -1
    grids: list[Grid]
    row_at: torch.Tensor  # for each place in the flattened grids
    place_of: torch.Tensor  # [W + E]


def pack(
    words: Sequence[np.ndarray],
    entities: Sequence[np.ndarray] | None,
    first_position: int,
    longest_mention: int,
    device: torch.device,
) -> Packed:
    """For each window, its token ids and its entities [E, 3]: first position, end position, id."""
    counts = [*map(len, words), *(map(len, entities) if entities else [0] * len(words))]
    rows = torch.arange(sum(counts)).split(counts)
    word_rows, entity_rows = rows[: len(words)], rows[len(words) :]
    # An accelerator loses more to extra calls than to padding in its fused attention.
    groups = _of_like_length(counts[: len(words)]) if device.type == "cpu" else [[*range(len(words))]]
    grids, places = [], []
    for group in groups:
        halves = [_padded([kind[window] for window in group]) for kind in (word_rows, entity_rows)]
        places.append(torch.cat(halves, dim=1))
        grids.append(Grid(to_device(places[-1] >= 0, device), halves[0].shape[1]))
    row_at = torch.cat([lines.flatten() for lines in places])
    place_of = row_at.argsort()[-sum(counts) :]

    mentions = torch.from_numpy(np.concatenate(entities or [np.zeros((0, 3))])).long()
    if entities and not len(mentions):
        # One that no window attends to, so that the entity weights get their gradient of zero as in any other batch.
        mentions, place_of = mentions.new_zeros(1, 3), functional.pad(place_of, (0, 1))
    first, end, entity_ids = mentions.unbind(dim=1)
    positions = first[:, None] + torch.arange(longest_mention)
    tensors = {
        "input_ids": torch.from_numpy(np.concatenate(words)).long(),
        "position_ids": first_position + torch.cat([torch.arange(len(ids)) for ids in words]),
        "entity_ids": entity_ids,
        "entity_position_ids": positions.masked_fill(positions >= end[:, None], -1),
        "word_at": _padded(word_rows),
        "row_at": row_at.clamp(min=0),
        "place_of": place_of,
    }
    return Packed(grids=grids, **{name: to_device(tensor, device) for name, tensor in tensors.items()})


def _padded(lines: Sequence[torch.Tensor]) -> torch.Tensor:
    return pad_sequence([*lines], batch_first=True, padding_value=-1)


def _of_like_length(lengths: list[int]) -> list[list[int]]:
    groups: list[list[int]] = []
    for window in sorted(range(len(lengths)), key=lambda window: -lengths[window]):
        if not groups or lengths[window] < SHORTEST_SHARE * lengths[groups[-1][0]]:
            groups.append([])
        groups[-1].append(window)
    return groups


class SpanLogits(nn.Module):
    """Gives [2, B, L] for start and end, with all but the words ruled out. The stock loss lets padding in."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module
        for layer in module.luke.encoder.layer:
            layer.attention.self.__class__ = _PackedAttention

    def forward(self, packed: Packed) -> torch.Tensor:
        luke, input_ids = self.module.luke, packed.input_ids[None]
        words = luke.embeddings(input_ids, torch.zeros_like(input_ids), packed.position_ids[None])
        entities = None
        if len(packed.entity_ids):
            entities = luke.entity_embeddings(packed.entity_ids[None], packed.entity_position_ids[None])
        words = luke.encoder(words, entities, attention_mask=packed).last_hidden_state[0]
        logits = self.module.qa_outputs(words).float()[packed.word_at.clamp(min=0)]
        return logits.permute(2, 0, 1).masked_fill(packed.word_at < 0, -torch.inf)


class _PackedAttention(LukeSelfAttention):
    def forward(self, words: torch.Tensor, entities: torch.Tensor | None, packed: Any = None, *rest: Any) -> Any:
        if not isinstance(packed, Packed):
            return super().forward(words, entities, packed, *rest)

        def in_grids(rows: torch.Tensor) -> list[torch.Tensor]:
            """[1, rows, H] -> [windows, heads, L, D] for each grid"""
            parts = rows[0].index_select(0, packed.row_at).split([grid.is_filled.numel() for grid in packed.grids])
            return [
                part.view(*grid.is_filled.shape, self.num_attention_heads, -1).transpose(1, 2)
                for part, grid in zip(parts, packed.grids, strict=True)
            ]

        hidden = words if entities is None else torch.cat([words, entities], dim=1)
        if entities is not None and self.use_entity_aware_attention:
            # Each row has a query for words and one for entities.
            queries = [
                torch.cat([self.query(words), self.e2w_query(entities)], dim=1),
                torch.cat([self.w2e_query(words), self.e2e_query(entities)], dim=1),
            ]
            attend = _attend_in_two_parts if hidden.is_cpu else _attend_at_double_width
        else:
            queries, attend = [self.query(hidden)], _attend
        dropout = self.dropout.p if self.training else 0.0
        states = map(in_grids, [*queries, self.key(hidden), self.value(hidden)])
        contexts = [attend(grid, dropout, *each) for grid, *each in zip(packed.grids, *states, strict=True)]
        places = torch.cat([context.transpose(1, 2).flatten(0, 1) for context in contexts])
        rows, count = places.index_select(0, packed.place_of).flatten(1)[None], words.shape[1]
        return rows[:, :count], None if entities is None else rows[:, count:]


def _attend(grid: Grid, dropout: float, *states: torch.Tensor) -> torch.Tensor:
    query, key, value = states
    mask, scale = grid.is_filled[:, None, None], value.shape[3] ** -0.5
    if query.device.type == "npu":  # torch-npu broadcasts a mask over the queries only from 2.12.
        mask = mask.expand(-1, -1, query.shape[2], -1)
    return functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)


def _attend_at_double_width(grid: Grid, dropout: float, *states: torch.Tensor) -> torch.Tensor:
    """One fused call: the two queries stand side by side, and a key picks its half by being zero in the other."""
    for_words, for_entities, key, value = states
    words, entities = key.tensor_split([grid.word_columns], dim=2)
    key = torch.cat([functional.pad(words, (0, key.shape[3])), functional.pad(entities, (key.shape[3], 0))], dim=2)
    return _attend(grid, dropout, torch.cat([for_words, for_entities], dim=3), key, value)


def _attend_in_two_parts(grid: Grid, dropout: float, *states: torch.Tensor) -> torch.Tensor:
    """A CPU has no fused kernel for the above, so there the zeros would only double the work."""
    for_words, for_entities, key, value = states
    words, entities = (key * key.shape[3] ** -0.5).tensor_split([grid.word_columns], dim=2)
    scores = torch.cat([for_words @ words.mT, for_entities @ entities.mT], dim=3)
    scores += torch.where(grid.is_filled, 0.0, -torch.inf)[:, None, None]
    return functional.dropout(scores.softmax(dim=3), dropout) @ value
