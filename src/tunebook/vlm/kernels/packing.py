"""Attention over samples that are joined end to end, so that no work goes into padding.

After `enable_packing`, a forward pass with `segment_lengths=[...]` attends within each segment only. Without that
argument the model behaves as before. Its own mask is not used, so the self-check rules out models with a window.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tunebook.hardware.attention import attend_in_strips, suits_strips
from tunebook.model.wrappers import language_backbone
from tunebook.vlm.kernels import varlen

SDPA_BY_SEGMENT = "sdpa_by_segment"


def enable_packing(backbone: nn.Module) -> None:
    """`backbone` is the stack of text layers. Its attention must be eager, sdpa or flash attention."""
    enable_segment_attention(backbone)
    backbone.forward = _PackedForward(backbone)


def enable_segment_attention(stack: Any) -> bool:
    """Lets the SDPA of a decoder or a vision encoder take `segment_lengths`. Returns whether its attention is SDPA."""
    if stack.config._attn_implementation == "sdpa":
        use_segment_attention(stack, SDPA_BY_SEGMENT, sdpa_by_segment)
    return bool(stack.config._attn_implementation == SDPA_BY_SEGMENT)


def is_packing(model: nn.Module) -> bool:
    return isinstance(language_backbone(model).forward, _PackedForward)


def shares_prompts(model: nn.Module) -> bool:
    """Whether a pass with gradients may have `attend_through`."""
    backbone: Any = language_backbone(model)
    implementation = backbone.config._attn_implementation
    return is_packing(model) and implementation != "eager" and "flash" not in implementation


def use_segment_attention(backbone: Any, name: str, attend: Callable[..., torch.Tensor]) -> None:
    """Packed samples go to `attend`, which is called as `sdpa_by_segment` is. Any other input goes to SDPA."""

    def choose(
        module: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        segment_lengths: list[int] | None = None,
        across_ranks: Callable[..., torch.Tensor] | None = None,
        attend_through: Callable[..., torch.Tensor] | None = None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, None]:
        if segment_lengths is None:
            return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
        own = partial(attend_through, attend) if attend_through else attend
        whole = partial(across_ranks, own) if across_ranks else own
        return whole(module, query, key, value, segment_lengths, **kwargs), None

    AttentionInterface.register(name, choose)
    AttentionMaskInterface.register(name, sdpa_mask)
    backbone.config._attn_implementation = name


@contextmanager
def segment_attention(model: nn.Module) -> Iterator[None]:
    """For passes with `attend_through`, which transformers' flash attention does not take."""
    backbone: Any = language_backbone(model)
    if "flash" not in (implementation := backbone.config._attn_implementation):
        yield
        return
    use_segment_attention(backbone, SDPA_BY_SEGMENT, sdpa_by_segment)
    try:
        yield
    finally:
        backbone.config._attn_implementation = implementation


class _PackedForward:
    def __init__(self, backbone: Any) -> None:
        self._backbone, self._forward = backbone, backbone.forward

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if (lengths := inputs.get("segment_lengths")) is not None:
            like = inputs["position_ids"] if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
            inputs |= _describe_segments(lengths, self._backbone.config._attn_implementation, like)
        return self._forward(*args, **inputs)


def _describe_segments(lengths: list[int], implementation: str, like: torch.Tensor) -> dict[str, Any]:
    if implementation == "eager":
        allowed = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool, device=like.device).tril() for n in lengths))
        return {"attention_mask": torch.where(allowed, 0.0, -torch.inf).to(like.dtype)[None, None]}
    if "flash" in implementation:
        return flash_segments(lengths, like.device)
    # transformers passes a 4-D mask through, so an empty one saves building a T x T mask that nothing reads.
    return {"attention_mask": like.new_empty(1, 1, 0, 0)}


def flash_segments(lengths: list[int], device: torch.device) -> dict[str, Any]:
    """The arguments with which transformers' flash attention finds the segments without asking the device."""
    bounds, longest = varlen.segment_bounds(tuple(lengths), device), max(lengths)
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def sdpa_by_segment(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, lengths: list[int], **kwargs: Any
) -> torch.Tensor:
    """Takes [1, heads, T, D] and returns [1, T, heads, D]. On CUDA all segments go in one call."""
    causal, (_, heads, _, width) = kwargs.get("is_causal", getattr(module, "is_causal", True)), query.shape
    if kernel := len(lengths) > 1 and varlen.find_kernel(query.device, query.dtype, heads, key.shape[1], width, causal):
        row = varlen.Segments(tuple(lengths), causal, kwargs.get("scaling"), kwargs.get("dropout", 0.0))
        return kernel(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), row)[None]
    if query.is_cuda and query.dtype == torch.float32:
        # The fused kernel for fp32 cannot share keys between heads, and the plain one keeps T x T matrices.
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    segments = zip(*(tensor.split(lengths, dim=2) for tensor in (query, key, value)), strict=True)
    return torch.cat([_attend_within(module, segment, causal, kwargs) for segment in segments], dim=1)


def _attend_within(module: nn.Module, segment: tuple[torch.Tensor, ...], causal: bool, kwargs: Any) -> torch.Tensor:
    query, key, value = segment
    if suits_strips(key) and query.shape[2] == key.shape[2] and not kwargs.get("dropout"):
        scale = kwargs.get("scaling") or query.shape[3] ** -0.5
        return attend_in_strips(query, key, value, scale=scale, causal=causal).transpose(1, 2)
    return sdpa_attention_forward(module, query, key, value, None, **kwargs)[0]
