"""Finds the model inside its wrappers, and lets a wrapper answer for its submodel."""

from collections.abc import Sequence
from typing import Any

from torch import nn

# Where DDP, FSDP1 and torch.compile keep the model. FSDP2 wraps nothing.
WRAPPER_ATTRIBUTES = ("module", "_fsdp_wrapped_module", "_orig_mod")
BACKBONE_ATTRIBUTES = ("language_model", "text_model", "llm", "thinker", "model", "transformer")
DELEGATED_METHODS = ("forward", "generate", "get_input_embeddings", "get_output_embeddings")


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
    """The stack of text layers, without the vision encoder or the head, of a possibly wrapped model."""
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
