"""SAM's attention without its position bias as a matrix, which takes 400 MB a layer for one global view.

The bias of a query and a key is one term for the key's row plus one for its column. So the query carries its terms for
all rows and columns, the key says which are its own, and their product adds the right two.
"""

import math

import torch
from torch import nn
from torch.nn import functional
from transformers.models.deepseek_ocr2.modeling_deepseek_ocr2 import DeepseekOcr2SamVisionSdpaAttention

WIDTH_MULTIPLE = 16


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
        in_row = torch.eye(rows, dtype=key.dtype, device=key.device)[:, None, None].expand_as(by_row)
        in_column = torch.eye(columns, dtype=key.dtype, device=key.device)[:, None].expand_as(by_column)
        width = folded_width(key.shape[4], rows, columns)

        def side_by_side(*parts: torch.Tensor) -> torch.Tensor:
            """[B, heads, rows x columns, width]"""
            zeros = key.new_zeros(()).expand(*key.shape[:4], width - sum(part.shape[4] for part in parts))
            return torch.cat([*parts, zeros], dim=4).flatten(1, 2).transpose(1, 2)

        states = side_by_side(query * self.scale, by_row, by_column), side_by_side(key, in_row, in_column)
        context = functional.scaled_dot_product_attention(*states, side_by_side(value), scale=1.0)
        return self.proj(context[..., : value.shape[4]].transpose(1, 2).reshape(hidden_states.shape)), None


def _by_distance(table: torch.Tensor, side: int) -> torch.Tensor:
    """[side, side, D]: the table's entry for each query and key, after stretching it to this side."""
    stretched = functional.interpolate(table.T[None], size=2 * side - 1, mode="linear")[0].T
    places = torch.arange(side, device=table.device)
    return stretched[places[:, None] - places + side - 1]
