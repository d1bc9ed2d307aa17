"""Puts Ascend's fused operators into one model. Other models in the process, and the state dict, stay as they are."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from tunebook.core.ascend import ascend_host
from tunebook.core.errors import log
from tunebook.model.experts import expert_modules
from tunebook.model.wrappers import language_backbone
from tunebook.settings.language import LanguageConfig
from tunebook.vlm.kernels import npu_operators, routed
from tunebook.vlm.kernels.packing import SDPA_BY_SEGMENT, is_packing, sdpa_by_segment, use_segment_attention

DEVICE_TYPE = "npu"
FUSED = "npu_fused"


@dataclass(frozen=True)
class Fusable:
    """A recipe's word on which of its modules compute what the operators do. Experts are found by their weights."""

    rms_norms: tuple[type[nn.Module], ...]
    # For each attention class: the rotary function that its `forward` calls, and the operator that equals it.
    rotary: Mapping[type[nn.Module], tuple[str, Callable[..., Any]]]


def is_wanted(config: LanguageConfig, device: torch.device) -> bool:
    lacks_them = device.type == "npu" and ascend_host().is_first_generation
    return device.type == DEVICE_TYPE and config.fused_ops and not lacks_them


def fuse(model: nn.Module, fusable: Fusable) -> None:
    """Call this after `enable_packing` and before sharding."""
    obstacles = attach_operators(model, fusable)
    log.info("fused operators: %s", ", ".join(name for name, obstacle in obstacles.items() if not obstacle) or "none")
    for name, obstacle in obstacles.items():
        if obstacle:
            _note_fallback(name, obstacle)


def attach_operators(model: nn.Module, fusable: Fusable) -> dict[str, str | None]:
    """Returns, for each kind of operator, why it was left out, or None."""
    return {
        "experts": _fuse_experts(model),
        "RMSNorm": _fuse_norms(model, fusable),
        "rotary": _fuse_rotary(model, fusable),
        "packed attention": _fuse_attention(model),
    }


@cache
def _note_fallback(operator: str, reason: str) -> None:
    log.warning("not fusing %s: %s", operator, reason)


def _fuse_experts(model: nn.Module) -> str | None:
    modules = expert_modules(model)
    if not modules:
        return "the model has none"
    sizes, (count, *widths) = modules[0].config, modules[0].gate_up_proj.shape
    if sizes.hidden_act not in ("silu", "swish"):
        return f"their activation is {sizes.hidden_act}, not SiLU"
    if count > npu_operators.MOST_EXPERTS or sizes.num_experts_per_tok > npu_operators.MOST_CHOICES:
        return f"the limits are {npu_operators.MOST_EXPERTS} experts, and {npu_operators.MOST_CHOICES} for a token"
    if max(widths) > npu_operators.WIDEST_MATRIX:
        return f"they are wider than {npu_operators.WIDEST_MATRIX}"
    for module in modules:
        routed.use_operators(module, npu_operators.EXPERT_OPERATORS)
    return None


def _fuse_norms(model: nn.Module, fusable: Fusable) -> str | None:
    norms = [module for module in model.modules() if isinstance(module, fusable.rms_norms)]
    for norm in norms:
        norm.forward = MethodType(npu_operators.rms_norm, norm)
    return None if norms else "the model has none of the listed classes"


def _fuse_rotary(model: Any, fusable: Fusable) -> str | None:
    if any(getattr(module, "attention_scaling", 1) > 1 for module in model.modules()):
        return "its tables are scaled beyond 1"
    layers = [module for module in model.modules() if type(module) in fusable.rotary]
    if not layers:
        return "the model has none of the listed classes"
    if any(layer.head_dim > npu_operators.WIDEST_HEAD for layer in layers):
        return f"its heads are wider than {npu_operators.WIDEST_HEAD}"
    for kind, (name, _) in fusable.rotary.items():
        if name not in inspect.unwrap(kind.forward).__globals__:
            return f"the module of {kind.__name__} has no {name} in this version of transformers"
    for layer in layers:
        layer.forward = partial(_forward_with_rotary, layer, *fusable.rotary[type(layer)])
    return None


def _forward_with_rotary(
    layer: nn.Module, name: str, operator: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """transformers calls a global function here, so that name is rebound for the length of one call."""
    names, calls = inspect.unwrap(type(layer).forward).__globals__, []
    plain = names[name]

    def rotate(*tensors: torch.Tensor) -> Any:
        calls.append(name)
        return _rotary_within_limits(operator, plain, *tensors)

    names[name] = rotate
    try:
        output = type(layer).forward(layer, *args, **kwargs)
    finally:
        names[name] = plain
    if not calls:
        _note_fallback("rotary", f"{type(layer).__name__} does not call {name} in this version of transformers")
    return output


def _rotary_within_limits(fused: Callable[..., Any], plain: Callable[..., Any], query: torch.Tensor, *rest: Any) -> Any:
    if query.ndim == 4 and len(query) > npu_operators.MOST_ROTARY_ROWS:
        _note_fallback("rotary", f"a batch has more than {npu_operators.MOST_ROTARY_ROWS} rows")
        return plain(query, *rest)
    return fused(query, *rest)


def _fuse_attention(model: nn.Module) -> str | None:
    backbone: Any = language_backbone(model)
    if not is_packing(model):
        return "the samples are padded"
    if backbone.config._attn_implementation != SDPA_BY_SEGMENT:
        return "--attn-impl asks for another kernel"
    if any(getattr(module, "head_dim", 0) > npu_operators.WIDEST_HEAD for module in backbone.modules()):
        return f"its heads are wider than {npu_operators.WIDEST_HEAD}"
    use_segment_attention(backbone, FUSED, _attention_within_limits)
    return None


def _attention_within_limits(*args: Any, **kwargs: Any) -> torch.Tensor:
    lengths = args[-1]
    if len(lengths) > npu_operators.MOST_SEGMENTS or sum(lengths) > npu_operators.MOST_TOKENS:
        limits = f"{npu_operators.MOST_SEGMENTS} samples or {npu_operators.MOST_TOKENS} tokens"
        _note_fallback("packed attention", f"a micro-batch has more than {limits}")
        return sdpa_by_segment(*args, **kwargs)
    return npu_operators.packed_attention(*args, **kwargs)
