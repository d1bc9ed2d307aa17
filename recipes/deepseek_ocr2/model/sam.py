"""SAM's attention without its position bias as a matrix, which takes 400 MB a layer for one global view.

The bias of a query and a key is one term for the key's row plus one for its column. So the query carries its terms for
all rows and columns, the key says which are its own, and their product adds the right two.
That triples the width of global attention. A CPU does better to build the bias for a few queries at a time.
"""

import math
from itertools import product

import torch
from torch import nn
from torch.nn import functional
from transformers.models.deepseek_ocr2.modeling_deepseek_ocr2 import DeepseekOcr2SamVisionSdpaAttention

from tunebook.hardware import attend_in_strips, runs_on_cpu, suits_strips

WIDTH_MULTIPLE = 16
QUERIES_AT_ONCE = 256  # on a CPU, where their bias then stays in the cache


def folded_width(head_width: int, rows: int, columns: int) -> int:
    """Of queries, keys and values alike: fused kernels want one width, and a round one."""
    return math.ceil((head_width + rows + columns) / WIDTH_MULTIPLE) * WIDTH_MULTIPLE


def fold_position_bias(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is DeepseekOcr2SamVisionSdpaAttention and module.use_rel_pos:
            module.__class__ = _FoldedAttention


class _FoldedAttention(DeepseekOcr2SamVisionSdpaAttention):
    def forward(self, hidden_states: torch.Tensor, output_attentions: bool = False) -> tuple[torch.Tensor, None]:
        _, rows, columns, _ = hidden_states.shape
        # each [B, rows, columns, heads, D]
        query, key, value = self.qkv(hidden_states).unflatten(3, (3, self.num_attention_heads, -1)).unbind(dim=3)
        by_row = torch.einsum("brchd,rkd->brchk", query, _by_distance(self.rel_pos_h, rows))
        by_column = torch.einsum("brchd,ckd->brchk", query, _by_distance(self.rel_pos_w, columns))
        has_graph = by_row.requires_grad or by_column.requires_grad
        attend = _attend_with_bias if runs_on_cpu(query) and not has_graph else _attend_folded
        context = attend(query * self.scale, key, value, by_row, by_column)
        return self.proj(context.transpose(1, 2).reshape(hidden_states.shape)), None


def _heads_first(states: torch.Tensor) -> torch.Tensor:
    """[B, heads, rows x columns, D]"""
    return states.flatten(1, 2).transpose(1, 2)


def _attend_folded(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, by_row: torch.Tensor, by_column: torch.Tensor
) -> torch.Tensor:
    _, rows, columns, _, head_width = key.shape
    in_row = torch.eye(rows, dtype=key.dtype, device=key.device)[:, None, None].expand_as(by_row)
    in_column = torch.eye(columns, dtype=key.dtype, device=key.device)[:, None].expand_as(by_column)
    width = folded_width(head_width, rows, columns)

    def side_by_side(*parts: torch.Tensor) -> torch.Tensor:
        zeros = key.new_zeros(()).expand(*key.shape[:4], width - sum(part.shape[4] for part in parts))
        return _heads_first(torch.cat([*parts, zeros], dim=4))

    states = side_by_side(query, by_row, by_column), side_by_side(key, in_row, in_column), side_by_side(value)
    if suits_strips(states[1]):
        return attend_in_strips(*states[:2], _heads_first(value), scale=1.0)
    return functional.scaled_dot_product_attention(*states, scale=1.0)[..., :head_width]


def _attend_with_bias(*states: torch.Tensor) -> torch.Tensor:
    """Takes what `_attend_folded` takes. Not for training, which would keep every strip's bias."""
    query, key, value, by_row, by_column = (_heads_first(each).contiguous() for each in states)

    def add_bias(scores: torch.Tensor, queries: tuple[int, int, slice]) -> None:
        scores.view(len(scores), -1, by_column.shape[3]).add_(by_row[queries][..., None]).add_(
            by_column[queries][:, None]
        )

    if suits_strips(key):
        return attend_in_strips(query, key, value, scale=1.0, add_bias=add_bias)
    context, (_, heads, length, _) = torch.empty_like(query), query.shape
    for head, start in product(range(heads), range(0, length, QUERIES_AT_ONCE)):
        keys = slice(None), slice(head, head + 1)
        queries = *keys, slice(start, start + QUERIES_AT_ONCE)
        bias = (by_row[queries][..., None] + by_column[queries][..., None, :]).flatten(3)
        context[queries] = functional.scaled_dot_product_attention(
            query[queries], key[keys], value[keys], bias, scale=1.0
        )
    return context


def _by_distance(table: torch.Tensor, side: int) -> torch.Tensor:
    """[side, side, D]: the table's entry for each query and key, after stretching it to this side."""
    stretched = functional.interpolate(table.T[None], size=2 * side - 1, mode="linear")[0].T
    places = torch.arange(side, device=table.device)
    return stretched[places[:, None] - places + side - 1]
