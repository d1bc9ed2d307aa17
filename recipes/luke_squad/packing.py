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
from transformers.models.luke.modeling_luke import LukeSelfAttention

from tunebook.core.hardware.device import to_device


@dataclass(frozen=True)
class Packed:
    input_ids: torch.Tensor  # [W]
    position_ids: torch.Tensor  # [W]
    entity_ids: torch.Tensor  # [E]
    entity_position_ids: torch.Tensor  # [E, longest mention], padded with -1
    # Attention's grid [B, L] has a window on each line: its words, its entities, padding.
    row_at: torch.Tensor  # [B, L]
    is_filled: torch.Tensor  # [B, L]
    is_word: torch.Tensor  # [B, L]
    place_of: torch.Tensor  # [W + E], in the flattened grid


def pack(
    words: Sequence[np.ndarray],
    entities: Sequence[np.ndarray] | None,
    first_position: int,
    longest_mention: int,
    device: torch.device,
) -> Packed:
    """For each window, its token ids and its entities [E, 3]: first position, end position, id."""
    word_counts = torch.tensor([len(ids) for ids in words])[:, None]
    lengths = word_counts + torch.tensor([len(rows) for rows in entities] if entities else [0])[:, None]
    columns = torch.arange(int(lengths.max())).expand(len(words), -1)
    is_word, is_filled = columns < word_counts, columns < lengths
    place_of = torch.cat([is_word.flatten().nonzero(), (is_filled & ~is_word).flatten().nonzero()]).flatten()
    row_at = torch.zeros(columns.numel(), dtype=torch.long).index_copy(0, place_of, torch.arange(len(place_of)))

    mentions = torch.from_numpy(np.concatenate(entities or [np.zeros((0, 3))])).long()
    if entities and not len(mentions):
        # One that no window attends to, so that the entity weights get their gradient of zero as in any other batch.
        mentions, place_of = mentions.new_zeros(1, 3), functional.pad(place_of, (0, 1))
    first, end, entity_ids = mentions.unbind(dim=1)
    positions = first[:, None] + torch.arange(longest_mention)
    tensors = (
        *(torch.from_numpy(np.concatenate(words)).long(), first_position + columns[is_word]),
        *(entity_ids, positions.masked_fill(positions >= end[:, None], -1)),
        *(row_at.view_as(columns), is_filled, is_word, place_of),
    )
    return Packed(*(to_device(tensor, device) for tensor in tensors))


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
        logits = self.module.qa_outputs(words).float()[packed.row_at * packed.is_word]
        return logits.permute(2, 0, 1).masked_fill(~packed.is_word, -torch.inf)


class _PackedAttention(LukeSelfAttention):
    def forward(self, words: torch.Tensor, entities: torch.Tensor | None, packed: Any = None, *rest: Any) -> Any:
        if not isinstance(packed, Packed):
            return super().forward(words, entities, packed, *rest)

        def by_head(rows: torch.Tensor) -> torch.Tensor:
            return rows[0].unflatten(1, (self.num_attention_heads, -1))

        def in_grid(rows: torch.Tensor) -> torch.Tensor:
            """[rows, heads, D] -> [B, heads, L, D]"""
            return rows.index_select(0, packed.row_at.flatten()).unflatten(0, packed.row_at.shape).transpose(1, 2)

        count, width = words.shape[1], self.attention_head_size
        hidden = words if entities is None else torch.cat([words, entities], dim=1)
        key, value = by_head(self.key(hidden)), by_head(self.value(hidden))
        if entities is not None and self.use_entity_aware_attention:
            # Each row has a query for words and one for entities. Side by side they make one query of twice the
            # width, and a key picks its half by being zero in the other. Fused kernels want values as wide.
            for_words = by_head(torch.cat([self.query(words), self.e2w_query(entities)], dim=1))
            for_entities = by_head(torch.cat([self.w2e_query(words), self.e2e_query(entities)], dim=1))
            query = torch.cat([for_words, for_entities], dim=2)
            key = torch.cat([functional.pad(key[:count], (0, width)), functional.pad(key[count:], (width, 0))])
            value = functional.pad(value, (0, width))
        else:
            query = by_head(self.query(hidden))
        context = functional.scaled_dot_product_attention(
            in_grid(query),
            in_grid(key),
            in_grid(value),
            attn_mask=packed.is_filled[:, None, None],
            dropout_p=self.dropout.p if self.training else 0.0,
            scale=width**-0.5,
        )
        rows = context[..., :width].transpose(1, 2).flatten(0, 1).index_select(0, packed.place_of).flatten(1)[None]
        return rows[:, :count], None if entities is None else rows[:, count:]
