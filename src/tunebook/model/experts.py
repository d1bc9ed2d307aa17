"""Finds transformers' fused experts with their LoRA adapters, and lays each adapter out by expert.

peft's B is [out, rank x experts], with the experts innermost. In memory it becomes [experts, out, rank], which divides
over ranks as the experts do. Every file keeps peft's layout.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tunebook.model.lora import ADAPTER
from tunebook.model.parameters import CODES, SCALES

WEIGHTS = ("gate_up_proj", "down_proj")


@dataclass(frozen=True)
class Experts:
    """One layer's: gate_up_proj [E, 2I, H] and down_proj [E, H, I]."""

    module: Any
    adapters: dict[str, Any]  # peft's wrappers by the name of their weight, each around the one before

    @property
    def outermost(self) -> Any:
        """What the layer calls."""
        return [self.module, *self.adapters.values()][-1]

    def factors(self, name: str) -> tuple[Any, Any]:
        """The modules that hold A and B."""
        return self.adapters[name].lora_A[ADAPTER], self.adapters[name].lora_B[ADAPTER]

    @property
    def stored(self) -> list[str]:
        """The names of the module's parameters: each weight, or its codes and scales."""
        endings = {name: (CODES, SCALES) if hasattr(self.module, name + CODES) else ("",) for name in WEIGHTS}
        return [name + ending for name in WEIGHTS for ending in endings[name]]

    def places(self) -> list[tuple[Any, str]]:
        """The module and the attribute of each weight and factor."""
        factors = [(factor, "weight") for name in self.adapters for factor in self.factors(name)]
        return [(self.module, name) for name in self.stored] + factors


def expert_modules(model: nn.Module) -> list[Any]:
    return [experts.module for experts in find_experts(model)]


def find_experts(model: nn.Module) -> list[Experts]:
    """Those with biases or norms of their own are left to transformers and peft."""
    found = []
    for path, module in model.named_modules():
        is_fused = hasattr(module, "_apply_gate") and all(torch.is_tensor(getattr(module, w, None)) for w in WEIGHTS)
        if is_fused and not (module.has_bias or getattr(module, "has_post_expert_norm", False)):
            wrappers: list[Any] = []
            while path.endswith(".base_layer"):
                path = path.removesuffix(".base_layer")
                wrappers.append(model.get_submodule(path))
            found.append(Experts(module, {wrapper.parameter_name: wrapper for wrapper in wrappers}))
    return found


def lay_out_by_expert(experts: Experts) -> None:
    for name in experts.adapters:
        _, factor = experts.factors(name)
        if factor.weight.ndim == 2:
            value = from_file_layout(factor.weight.detach(), experts.module.num_experts)
            factor.weight = nn.Parameter(value.contiguous(), factor.weight.requires_grad)


def laid_out_by_expert(model: nn.Module) -> set[str]:
    """The names of the factors whose layout in memory is not that of the files."""
    factors = {experts.factors(name)[1] for experts in find_experts(model) for name in experts.adapters}
    return {f"{name}.weight" for name, module in model.named_modules() if module in factors and module.weight.ndim == 3}


def from_file_layout(factor: torch.Tensor, experts: int) -> torch.Tensor:
    return factor.view(len(factor), -1, experts).permute(2, 0, 1)


def to_file_layout(factor: torch.Tensor) -> torch.Tensor:
    return factor.permute(1, 2, 0).flatten(1).contiguous()


def file_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Of each tensor in the state dict."""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict(keep_vars=True).items()}
    for name in laid_out_by_expert(model):
        experts, width, rank = shapes[name]
        shapes[name] = width, rank * experts
    return shapes
