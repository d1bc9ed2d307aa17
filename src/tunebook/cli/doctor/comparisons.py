"""Each fast operator beside a plain version of it, with inputs for both."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.integrations.flash_attention import flash_attention_forward

from tunebook.core.conv3d import patch_conv3d
from tunebook.model import nf4
from tunebook.model.attention import resolve_attention
from tunebook.model.bnb import import_bitsandbytes
from tunebook.model.experts import WEIGHTS, Experts
from tunebook.model.lora import ADAPTER
from tunebook.vlm.kernels import npu_fusion, npu_operators
from tunebook.vlm.kernels.packing import flash_segments, sdpa_by_segment
from tunebook.vlm.kernels.routed import Operators, apply_experts
from tunebook.vlm.objectives.loss import chunked_cross_entropy

SEGMENTS = [70, 1, 129]
TOKENS, WIDTH, INNER, EXPERTS, HEADS, KEY_HEADS, HEAD = sum(SEGMENTS), 256, 160, 8, 4, 2, 64
EMPTY_EXPERT, RANK = 2, 3
EPSILON = 1e-5


@dataclass(frozen=True)
class Comparison:
    name: str
    fast: Callable[..., torch.Tensor]
    plain: Callable[..., torch.Tensor]
    inputs: tuple[torch.Tensor, ...]  # each gets a gradient
    constants: tuple[torch.Tensor, ...] = ()  # further arguments, which keep their dtype


def comparisons(device: torch.device, dtype: torch.dtype) -> Iterator[Comparison]:
    """Those that training would use on this device."""
    hidden = torch.randn(TOKENS, WIDTH)
    head, targets = torch.randn(1000, WIDTH) / WIDTH**0.5, torch.randint(1000, (TOKENS,))
    yield Comparison("chunked loss", chunked_cross_entropy, _plain_loss, (hidden, head), (targets, torch.rand(TOKENS)))
    patches, kernel = torch.randn(16, 3, 2, 14, 14), torch.randn(WIDTH, 3, 2, 14, 14) / 32
    yield Comparison("patch embedding", _patch_product, functional.conv3d, (patches, kernel))

    weights = torch.randn(EXPERTS, 2 * INNER, WIDTH) / WIDTH**0.5, torch.randn(EXPERTS, WIDTH, INNER) / INNER**0.5
    choices = torch.rand(TOKENS, EXPERTS).index_fill(1, torch.tensor(EMPTY_EXPERT), -1).topk(2).indices
    experts = _plain_experts, (hidden, *weights, torch.rand(TOKENS, 2)), (choices,)
    yield Comparison("grouped experts", partial(_experts, Operators(), {}), *experts)
    shapes = [shape for _, out, width in map(torch.Tensor.size, weights) for shape in ((RANK, width), (out, RANK))]
    factors = [torch.randn(EXPERTS, *shape) / shape[1] ** 0.5 for shape in shapes]
    adapted = _merged_experts, (*factors, *experts[1]), (choices,)
    yield Comparison("experts with LoRA", partial(_routed_experts, Operators()), *adapted)
    if import_bitsandbytes():
        # Values that 4 bits hold, so that no device's rounding can choose another code.
        held = nf4.decode(*nf4.encode(weights[0][0].to(dtype)), weights[0][0].shape)
        yield Comparison("4-bit weights", _quantized_product, _held_product, (hidden,), (held,))

    states = tuple(torch.randn(1, heads, TOKENS, HEAD) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
    yield Comparison("attention by segment", partial(_attention, sdpa_by_segment), _plain_attention, states)
    if resolve_attention("auto", device, dtype) == "flash_attn":
        yield Comparison("flash attention", partial(_attention, _flash), _plain_attention, states)
    if device.type != npu_fusion.DEVICE_TYPE:
        return

    yield Comparison("fused experts", partial(_experts, npu_operators.EXPERT_OPERATORS, {}), *experts)
    yield Comparison("fused experts with LoRA", partial(_routed_experts, npu_operators.EXPERT_OPERATORS), *adapted)
    yield Comparison("fused attention", partial(_attention, npu_operators.packed_attention), _plain_attention, states)
    yield Comparison("fused RMSNorm", _fused_norm, _plain_norm, (hidden[None], torch.rand(WIDTH) + 0.5))
    angles = 7 * torch.rand(2, TOKENS, HEAD // 2)
    yield Comparison("fused rotary", _fused_rotary, _plain_rotary, (torch.randn(2, HEADS, TOKENS, HEAD),), (angles,))
    patch_states, angles = torch.randn(TOKENS, HEADS, HEAD), 7 * torch.rand(TOKENS, HEAD)
    yield Comparison("fused patch rotary", _fused_patch_rotary, _plain_rotary, (patch_states,), (angles,))


def _plain_loss(hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (functional.cross_entropy(hidden @ head.T, targets, reduction="none") * weights).sum()


def _patch_product(patches: torch.Tensor, kernel: torch.Tensor) -> torch.Tensor:
    layer = nn.Conv3d(3, WIDTH, (2, 14, 14), stride=(2, 14, 14), bias=False, device="meta")
    patch_conv3d(layer)
    return torch.func.functional_call(layer, {"weight": kernel}, patches)


def _quantized_product(hidden: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
    return hidden @ nf4.decode(*nf4.encode(held.to(hidden.dtype)), held.shape).T


def _held_product(hidden: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
    return hidden @ held.float().T


def _experts(using: Operators, adapters: dict[str, Any], *tensors: torch.Tensor) -> torch.Tensor:
    hidden, gate_up, down, shares, choices = tensors
    module = SimpleNamespace(gate_up_proj=gate_up, down_proj=down, is_transposed=False, _apply_gate=_swiglu)
    return apply_experts(Experts(module, adapters), hidden, choices, shares.float(), using)


def _routed_experts(using: Operators, *tensors: torch.Tensor) -> torch.Tensor:
    """A and B of each weight come first, each by expert."""
    adapters = {
        name: SimpleNamespace(
            lora_A={ADAPTER: SimpleNamespace(weight=first.flatten(0, 1))},
            lora_B={ADAPTER: SimpleNamespace(weight=second)},
            scaling={ADAPTER: 1.0},
        )
        for name, (first, second) in zip(WEIGHTS, (tensors[:2], tensors[2:4]), strict=True)
    }
    return _experts(using, adapters, *tensors[4:])


def _merged_experts(*tensors: torch.Tensor) -> torch.Tensor:
    gate_up_a, gate_up_b, down_a, down_b, hidden, gate_up, down, *routing = tensors
    return _plain_experts(hidden, gate_up + gate_up_b @ gate_up_a, down + down_b @ down_a, *routing)


def _swiglu(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, dim=-1)
    return functional.silu(gate) * up


def _plain_experts(*tensors: torch.Tensor) -> torch.Tensor:
    hidden, gate_up, down, shares, choices = tensors
    every_expert = _swiglu(hidden @ gate_up.mT) @ down.mT  # [E, T, H]
    return (every_expert[choices, torch.arange(TOKENS)[:, None]] * shares[..., None]).sum(dim=1)


def _attention(attend: Callable[..., torch.Tensor], *states: torch.Tensor) -> torch.Tensor:
    config = SimpleNamespace(_attn_implementation="flash_attention_2")
    module = SimpleNamespace(num_key_value_groups=HEADS // KEY_HEADS, is_causal=True, config=config)
    return attend(module, *states, SEGMENTS, scaling=HEAD**-0.5)


def _flash(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, lengths: list[int], scaling: float
) -> torch.Tensor:
    segments = flash_segments(lengths, query.device)
    return flash_attention_forward(module, query, key, value, None, scaling=scaling, **segments)[0]


def _plain_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    key, value = (states.repeat_interleave(HEADS // KEY_HEADS, dim=1) for states in (key, value))
    allowed = torch.block_diag(*(torch.ones(length, length).tril() for length in SEGMENTS))
    return ((query @ key.mT * HEAD**-0.5 + allowed.log()).softmax(dim=-1) @ value).transpose(1, 2)


def _fused_norm(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return npu_operators.rms_norm(SimpleNamespace(weight=weight, variance_epsilon=EPSILON), hidden)


def _plain_norm(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return weight * hidden * (hidden.square().mean(dim=-1, keepdim=True) + EPSILON).rsqrt()


def _fused_rotary(states: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    return npu_operators.rotary(states, states, angles.cos().to(states.dtype), angles.sin().to(states.dtype))[0]


def _fused_patch_rotary(states: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    return npu_operators.patch_rotary(states, states, angles.cos(), angles.sin())[0]


def _plain_rotary(states: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    width, angles = angles.shape[-1], angles[:, None]
    first, second = states[..., :width].chunk(2, dim=-1)
    turned = states[..., :width] * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()
    return torch.cat([turned, states[..., width:]], dim=-1)
