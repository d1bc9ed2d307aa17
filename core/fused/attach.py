"""Puts the fused operators into one model. Other models in the process, and the state dict, stay as they are."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tunebook.core.config import LanguageConfig
from tunebook.core.console import log
from tunebook.core.fused import operators
from tunebook.core.language.packing import SDPA_BY_SEGMENT, sdpa_by_segment, use_segment_attention
from tunebook.core.model.expert_parallel import expert_modules
from tunebook.core.model.helpers import language_backbone

DEVICE_TYPE = "npu"
FUSED = "npu_fused"


@dataclass(frozen=True)
class Fusable:
    """A recipe's word on which of its modules compute what the operators do. Experts are found by their weights."""

    rms_norms: tuple[type[nn.Module], ...]
    # For each attention class: the rotary function that its `forward` calls, and the operator that equals it.
    rotary: Mapping[type[nn.Module], tuple[str, Callable[..., Any]]]


def fuse(model: nn.Module, fusable: Fusable, config: LanguageConfig, device: torch.device) -> None:
    """Call this after `enable_packing` and before sharding. It does nothing off an NPU, or with --no-fused-ops."""
    if device.type != DEVICE_TYPE or not config.fused_ops:
        return
    obstacles = {
        "experts": _fuse_experts(model),
        "RMSNorm": _fuse_norms(model, fusable),
        "rotary": _fuse_rotary(model, fusable),
        "packed attention": _fuse_attention(language_backbone(model)),
    }
    log.info("fused operators: %s", ", ".join(name for name, obstacle in obstacles.items() if not obstacle) or "none")
    for name, obstacle in obstacles.items():
        if obstacle:
            _note_fallback(name, obstacle)


@cache
def _note_fallback(operator: str, reason: str) -> None:
    log.warning("not fusing %s: %s", operator, reason)


# Each of these returns why it changed nothing, or None.


def _fuse_experts(model: nn.Module) -> str | None:
    modules = expert_modules(model)
    if not modules:
        return "the model has none"
    sizes, (count, *widths) = modules[0].config, modules[0].gate_up_proj.shape
    if sizes.hidden_act not in ("silu", "swish"):
        return f"their activation is {sizes.hidden_act}, not SiLU"
    if count > operators.MOST_EXPERTS or sizes.num_experts_per_tok > operators.MOST_CHOICES:
        return f"the limits are {operators.MOST_EXPERTS} experts, and {operators.MOST_CHOICES} for a token"
    if max(widths) > operators.WIDEST_MATRIX:
        return f"they are wider than {operators.WIDEST_MATRIX}"
    ALL_EXPERTS_FUNCTIONS.register(FUSED, operators.experts)
    sizes._experts_implementation = FUSED
    return None


def _fuse_norms(model: nn.Module, fusable: Fusable) -> str | None:
    norms = [module for module in model.modules() if isinstance(module, fusable.rms_norms)]
    for norm in norms:
        norm.forward = MethodType(operators.rms_norm, norm)
    return None if norms else "the model has none of the listed classes"


def _fuse_rotary(model: Any, fusable: Fusable) -> str | None:
    """transformers calls a global function here, so each layer gets its own `forward` with that one name rebound."""
    if any(getattr(module, "attention_scaling", 1) > 1 for module in model.modules()):
        return "its tables are scaled beyond 1"
    forwards = {}
    for kind, (name, operator) in fusable.rotary.items():
        plain = inspect.unwrap(kind.forward)
        if name not in plain.__code__.co_names:
            return f"{kind.__name__} does not call {name} in this version of transformers"
        names = plain.__globals__ | {name: partial(_rotary_within_limits, operator, plain.__globals__[name])}
        forwards[kind] = FunctionType(plain.__code__, names, plain.__name__, plain.__defaults__, plain.__closure__)
    layers = [module for module in model.modules() if type(module) in forwards]
    if not layers:
        return "the model has none of the listed classes"
    if any(layer.head_dim > operators.WIDEST_HEAD for layer in layers):
        return f"its heads are wider than {operators.WIDEST_HEAD}"
    for layer in layers:
        layer.forward = MethodType(forwards[type(layer)], layer)
    return None


def _rotary_within_limits(fused: Callable[..., Any], plain: Callable[..., Any], query: torch.Tensor, *rest: Any) -> Any:
    if query.ndim == 4 and len(query) > operators.MOST_ROTARY_ROWS:
        _note_fallback("rotary", f"a batch has more than {operators.MOST_ROTARY_ROWS} rows")
        return plain(query, *rest)
    return fused(query, *rest)


def _fuse_attention(backbone: Any) -> str | None:
    if backbone.config._attn_implementation != SDPA_BY_SEGMENT:
        return "--attn-impl asks for another kernel"
    if any(getattr(module, "head_dim", 0) > operators.WIDEST_HEAD for module in backbone.modules()):
        return f"its heads are wider than {operators.WIDEST_HEAD}"
    use_segment_attention(backbone, FUSED, _attention_within_limits)
    return None


def _attention_within_limits(*args: Any, **kwargs: Any) -> torch.Tensor:
    lengths = args[-1]
    if len(lengths) > operators.MOST_SEGMENTS or sum(lengths) > operators.MOST_TOKENS:
        limits = f"{operators.MOST_SEGMENTS} samples or {operators.MOST_TOKENS} tokens"
        _note_fallback("packed attention", f"a micro-batch has more than {limits}")
        return sdpa_by_segment(*args, **kwargs)
    return operators.packed_attention(*args, **kwargs)
