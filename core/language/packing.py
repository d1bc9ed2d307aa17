"""Attention over samples that are joined end to end, so that no work goes into padding.

After `enable_packing`, a forward pass with `segment_lengths=[...]` attends within each segment only. Without that
argument the model behaves as before.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

SDPA_BY_SEGMENT = "sdpa_by_segment"


def enable_packing(backbone: nn.Module) -> None:
    """`backbone` is the stack of text layers. Its attention must be eager, sdpa or flash attention."""
    config: Any = backbone.config
    if config._attn_implementation == "sdpa":
        AttentionInterface.register(SDPA_BY_SEGMENT, _sdpa_by_segment)
        AttentionMaskInterface.register(SDPA_BY_SEGMENT, sdpa_mask)
        config._attn_implementation = SDPA_BY_SEGMENT
    backbone.register_forward_pre_hook(_describe_segments, with_kwargs=True)


def _describe_segments(backbone: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    lengths = kwargs.get("segment_lengths")
    if lengths is None:
        return args, kwargs
    like = kwargs["position_ids"] if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
    implementation = backbone.config._attn_implementation
    if implementation == "eager":
        allowed = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool).tril() for n in lengths))
        mask = torch.where(allowed, 0.0, -torch.inf).to(like.device, like.dtype)
        return args, kwargs | {"attention_mask": mask[None, None]}
    if "flash" in implementation:
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(like.device, non_blocking=True)
        longest = max(lengths)
        return args, kwargs | {
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds,
            "max_length_q": longest,
            "max_length_k": longest,
        }
    # transformers passes a 4-D mask through, so an empty one saves building a T x T mask that nothing reads.
    return args, kwargs | {"attention_mask": like.new_empty(1, 1, 0, 0)}


def _sdpa_by_segment(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    segment_lengths: list[int] | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, T, D] and returns [1, T, heads, D]."""
    if segment_lengths is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    segments = zip(*(tensor.split(segment_lengths, dim=2) for tensor in (query, key, value)), strict=True)
    outputs = [sdpa_attention_forward(module, *segment, None, **kwargs)[0] for segment in segments]
    return torch.cat(outputs, dim=1), None
