"""The only calls of `torch.ops.npu`. Each function has the signature of the plain code that it replaces."""

from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from tunebook.vlm.kernels.grouped import GroupedLinear, Groups
from tunebook.vlm.kernels.routed import Operators

# The vendor's limits.
MOST_EXPERTS = 1024
MOST_CHOICES = 512
WIDEST_MATRIX = 65535
WIDEST_HEAD = 768
MOST_ROTARY_ROWS = 999
MOST_SEGMENTS = 1000
MOST_TOKENS = 1_000_000

CAUSAL_MASK_SIDE = 2048  # whatever the length of the input
BOTTOM_RIGHT_CAUSAL = 3


def rms_norm(norm: Any, hidden: torch.Tensor) -> torch.Tensor:
    return torch.ops.npu.npu_rms_norm(hidden, norm.weight.to(hidden.dtype), epsilon=norm.variance_epsilon)[0]


def rotary(query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """[B, heads, T, D] with tables [B or 1, T, R]. The first R of each head's D turn, in halves."""
    width = cos.shape[-1]

    def turn(states: torch.Tensor) -> torch.Tensor:
        turned = torch.ops.npu.npu_rotary_mul(states[..., :width], cos[:, None], sin[:, None], "half")
        return turned if width == states.shape[-1] else torch.cat([turned, states[..., width:]], dim=-1)

    return turn(query), turn(key)


def patch_rotary(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """A vision encoder's: [T, heads, D] with tables [T, D], in fp32."""
    tables = cos[None, :, None].float(), sin[None, :, None].float()
    return tuple(torch.ops.npu.npu_rotary_mul(x[None].float(), *tables, "half")[0].to(x.dtype) for x in (query, key))


def _grouped_product(left: torch.Tensor, right: torch.Tensor, groups: Groups, **grouping: int) -> torch.Tensor:
    return torch.ops.npu.npu_grouped_matmul([left], [right], group_list=groups.ends, group_list_type=0, **grouping)[0]


def _multiply(rows: torch.Tensor, weight: torch.Tensor, groups: Groups) -> torch.Tensor:
    return _grouped_product(rows, weight.mT, groups, split_item=2, group_type=0)


def _weight_gradient(output_grad: torch.Tensor, rows: torch.Tensor, groups: Groups) -> torch.Tensor:
    """The vendor's grouped product has no backward of its own."""
    return groups.without_idle(_grouped_product(output_grad.T, rows, groups, split_item=3, group_type=2))


def _combine(rows: torch.Tensor, places: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(rows.dtype, shares.dtype)
    return torch.ops.npu.npu_moe_token_unpermute(rows.to(dtype), places, shares.to(dtype))


EXPERT_OPERATORS = Operators(
    sort=lambda hidden, choices: torch.ops.npu.npu_moe_token_permute(hidden, choices.int()),
    grouped_linear=partial(GroupedLinear.apply, _multiply, _weight_gradient),
    gate=lambda _module, rows: torch.ops.npu.npu_swiglu(rows, dim=-1),
    combine=_combine,
)


@cache
def _causal_mask(device: torch.device) -> torch.Tensor:
    """True hides, the reverse of SDPA."""
    return torch.ones(CAUSAL_MASK_SIDE, CAUSAL_MASK_SIDE, dtype=torch.bool, device=device).triu(1)


def packed_attention(
    _module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segment_lengths: list[int],
    *,
    scaling: float,
    dropout: float = 0.0,
    **_: Any,
) -> torch.Tensor:
    """Causal within each segment. Takes [1, heads, T, D] and returns [1, T, heads, D]."""
    ends = list(accumulate(segment_lengths))
    return torch.ops.npu.npu_fusion_attention(
        *(states[0].transpose(0, 1) for states in (query, key, value)),
        head_num=query.shape[1],
        input_layout="TND",
        atten_mask=_causal_mask(query.device),
        scale=scaling,
        keep_prob=1 - dropout,
        actual_seq_qlen=ends,
        actual_seq_kvlen=ends,
        sparse_mode=BOTTOM_RIGHT_CAUSAL,
    )[0][None]
