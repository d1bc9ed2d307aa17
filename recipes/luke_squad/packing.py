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

from tunebook.core.hardware.device import to_device

SHORTEST_SHARE = 0.8  # of a grid's longest line


@dataclass(frozen=True)
class Packed:
    input_ids: torch.Tensor  # [W]
    position_ids: torch.Tensor  # [W]
    entity_ids: torch.Tensor  # [E]
    entity_position_ids: torch.Tensor  # [E, longest mention], padded with -1
    word_at: torch.Tensor  # [B, longest window], padded with -1
    # Attention works on grids [windows, L]. A line has a window's words, its entities, and padding.
    is_filled: list[torch.Tensor]  # for each grid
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
    lines = [torch.cat(pair) for pair in zip(word_rows, entity_rows, strict=True)]
    # An accelerator loses more to extra calls than to padding in its fused attention.
    groups = _by_length(lines) if device.type == "cpu" else [lines]
    grids = [pad_sequence(group, batch_first=True, padding_value=-1) for group in groups]
    row_at = torch.cat([grid.flatten() for grid in grids])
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
        "word_at": pad_sequence([*word_rows], batch_first=True, padding_value=-1),
        "row_at": row_at.clamp(min=0),
        "place_of": place_of,
    }
    is_filled = [to_device(grid >= 0, device) for grid in grids]
    return Packed(is_filled=is_filled, **{name: to_device(tensor, device) for name, tensor in tensors.items()})


def _by_length(lines: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    groups: list[list[torch.Tensor]] = []
    for line in sorted(lines, key=len, reverse=True):
        if not groups or len(line) < SHORTEST_SHARE * len(groups[-1][0]):
            groups.append([])
        groups[-1].append(line)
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

        def by_head(rows: torch.Tensor) -> torch.Tensor:
            return rows[0].unflatten(1, (self.num_attention_heads, -1))

        def in_grids(rows: torch.Tensor) -> list[torch.Tensor]:
            """[rows, heads, D] -> [windows, heads, L, D] for each grid"""
            parts = rows.index_select(0, packed.row_at).split([grid.numel() for grid in packed.is_filled])
            return [
                part.unflatten(0, grid.shape).transpose(1, 2)
                for part, grid in zip(parts, packed.is_filled, strict=True)
            ]

        count, width = words.shape[1], self.attention_head_size
        hidden = words if entities is None else torch.cat([words, entities], dim=1)
        key, value = by_head(self.key(hidden)), by_head(self.value(hidden))
        if entities is not None and self.use_entity_aware_attention:
            # Each row has a query for words and one for entities. Side by side they make one query of twice the
            # width, and a key picks its half by being zero in the other.
            for_words = by_head(torch.cat([self.query(words), self.e2w_query(entities)], dim=1))
            for_entities = by_head(torch.cat([self.w2e_query(words), self.e2e_query(entities)], dim=1))
            query = torch.cat([for_words, for_entities], dim=2)
            key = torch.cat([functional.pad(key[:count], (0, width)), functional.pad(key[count:], (width, 0))])
        else:
            query = by_head(self.query(hidden))
        dropout = self.dropout.p if self.training else 0.0
        contexts = [
            functional.scaled_dot_product_attention(q, k, v, is_filled[:, None, None], dropout, scale=width**-0.5)
            for q, k, v, is_filled in zip(*map(in_grids, (query, key, value)), packed.is_filled, strict=True)
        ]
        places = torch.cat([context.transpose(1, 2).flatten(0, 1) for context in contexts])
        rows = places.index_select(0, packed.place_of).flatten(1)[None]
        return rows[:, :count], None if entities is None else rows[:, count:]
