"""Small tools for nested configs and wrapped models."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import is_flash_attn_2_available

from tunebook.core.errors import InputError

ATTENTION_NAMES = {
    "eager": "eager",
    "sdpa": "sdpa",
    "flash_attn": "flash_attention_2",
    "flash_attention_2": "flash_attention_2",
}
LEGACY_ATTENTION_KEYS = ("attn_implementation", "llm_attn_implementation")
LEGACY_FLASH_KEYS = ("use_flash_attn", "_flash_attn_2_enabled", "use_flash_attention_2")
# Where DDP, FSDP1 and torch.compile keep the model. FSDP2 wraps nothing.
WRAPPER_ATTRIBUTES = ("module", "_fsdp_wrapped_module", "_orig_mod")
BACKBONE_ATTRIBUTES = ("language_model", "text_model", "llm", "thinker", "model", "transformer")
DELEGATED_METHODS = ("forward", "generate", "get_input_embeddings", "get_output_embeddings")


def set_attention(config: PreTrainedConfig, implementation: str) -> None:
    """Chooses eager, sdpa or flash_attn on a config and all configs inside it, before the model is built."""
    if implementation not in ATTENTION_NAMES:
        raise InputError(f"--attn-impl takes eager, sdpa or flash_attn, not {implementation}")
    name = ATTENTION_NAMES[implementation]
    for nested in _nested_configs(config):
        nested._attn_implementation = name
        for key in LEGACY_ATTENTION_KEYS:
            if hasattr(nested, key):
                setattr(nested, key, name)
        for key in LEGACY_FLASH_KEYS:
            if hasattr(nested, key):
                setattr(nested, key, name == "flash_attention_2")


def resolve_attention(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    """`auto` is flash attention on a GPU that can run it, else sdpa. A request that cannot work stops now."""
    if requested == "auto":
        is_possible = device.type == "cuda" and dtype != torch.float32 and is_flash_attn_2_available()
        return "flash_attn" if is_possible and torch.cuda.get_device_capability(device) >= (8, 0) else "sdpa"
    if requested == "flash_attn" and not (
        device.type == "npu" or (device.type == "cuda" and is_flash_attn_2_available())
    ):
        raise InputError("--attn-impl flash_attn needs an NPU, or a CUDA GPU and the flash-attn package")
    if requested == "flash_attn" and dtype == torch.float32:
        raise InputError("--attn-impl flash_attn needs --dtype bf16 or fp16")
    return requested


def _nested_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _nested_configs(value)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any nesting of DDP, FSDP, torch.compile and peft."""
    if callable(get_base_model := getattr(type(model), "get_base_model", None)):
        return unwrap(get_base_model(model))
    children = dict(model.named_children())
    for name in WRAPPER_ATTRIBUTES:
        if name in children and len(children) == 1:
            return unwrap(children[name])
    return model


def language_backbone(model: nn.Module) -> nn.Module:
    """The stack of text layers, without the vision tower or the head, of a possibly wrapped model."""
    model = unwrap(model)
    children = dict(model.named_children())
    for name in BACKBONE_ATTRIBUTES:
        if name in children:
            return language_backbone(children[name])
    return model


def delegate(wrapper: nn.Module, submodel: str, methods: Sequence[str] | None = None) -> None:
    """Makes `wrapper` answer these methods with its submodel's (default: `forward`, `generate` and the like)."""
    target = wrapper.get_submodule(submodel)
    for method in methods or [name for name in DELEGATED_METHODS if hasattr(target, name)]:
        if not hasattr(target, method):
            raise AttributeError(f"{submodel} ({type(target).__name__}) has no method {method}")
        setattr(wrapper, method, _Delegated(wrapper, submodel, method))


class _Delegated:
    """An object, not a closure, so that a deep copy of the wrapper calls its own submodel."""

    def __init__(self, wrapper: nn.Module, submodel: str, method: str) -> None:
        self.wrapper, self.submodel, self.method = wrapper, submodel, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        target = self.wrapper.get_submodule(self.submodel)
        # Calling the module instead of its `forward` runs its hooks, FSDP's among them.
        return (target if self.method == "forward" else getattr(target, self.method))(*args, **kwargs)


def enable_recompute(model: PreTrainedModel) -> None:
    """Recomputes each block in the backward pass."""
    # The reentrant kind silently gives no gradient to a block whose inputs are all frozen.
    model.activation_checkpointing_enable({"use_reentrant": False})
    # transformers also makes the inputs require gradients, which sends a backward pass through frozen towers.
    if hasattr(model, "_require_grads_hooks"):
        model.disable_input_require_grads()
