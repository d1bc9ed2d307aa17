"""Counts the products that a training step cannot avoid, from the shapes that the model's layers get.

These are each layer's forward pass, the gradient of its input where something before it trains, and the gradient of
its weight where that trains. Recomputation does not count, and causal attention counts half.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from tunebook.model.experts import WEIGHTS, Experts, find_experts

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
# What attention modules call the layer that makes their queries, and how many kinds of state that layer makes.
QUERY_LAYERS = {"q_proj": 1, "query": 1, "qkv": 3}


def count_needed_flops(model: nn.Module, add: Callable[[int], object]) -> None:
    """From now on, each forward pass in training mode reports its own FLOPs and those of its backward pass."""
    counts: dict[nn.Module, Callable[..., int]] = {}
    counts |= {experts.module: partial(_experts, experts) for experts in find_experts(model)}
    for module in model.modules():
        # A quantised weight is a plain attribute.
        weight = dict(module.named_parameters(recurse=False)).get("weight", vars(module).get("weight"))
        if isinstance(module, CONVOLUTIONS):
            counts[module] = partial(_convolution, module)
        elif torch.is_tensor(weight) and weight.ndim == 2 and not isinstance(module, nn.Embedding):
            counts[module] = partial(_linear, module)
        for name in QUERY_LAYERS.keys() & dict(module.named_children()):
            if width := getattr(getattr(module, name), "out_features", 0):  # Others work on feature maps.
                counts[module] = partial(_attention, module, width // QUERY_LAYERS[name])
    tracker = ModuleTracker()

    def report(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if module.training and not tracker.is_bw:
            first = args[0] if args else kwargs["hidden_states"]
            add(counts[module](first, output[0] if isinstance(output, tuple) else output, args[1:], kwargs))

    for module in counts:
        module.register_forward_hook(report, with_kwargs=True)


def _product(elements: int, rows: torch.Tensor, weight: torch.Tensor) -> int:
    return 2 * elements * (1 + rows.requires_grad + weight.requires_grad)


def _linear(layer: Any, rows: torch.Tensor, *_: Any) -> int:
    return _product(rows.numel() * len(layer.weight), rows, layer.weight)


def _convolution(layer: Any, pixels: torch.Tensor, output: torch.Tensor, *_: Any) -> int:
    return _product(output.numel() * math.prod(layer.weight.shape[1:]), pixels, layer.weight)


def _experts(experts: Experts, hidden: torch.Tensor, _output: torch.Tensor, routing: Any, _kwargs: Any) -> int:
    weights = [getattr(experts.module, name) for name in WEIGHTS]
    weights += [factor.weight for name in experts.adapters for factor in experts.factors(name)]
    rows = routing[0].numel()
    return sum(_product(rows * weight.numel() // experts.module.num_experts, hidden, weight) for weight in weights)


def _attention(module: Any, width: int, hidden: torch.Tensor, output: torch.Tensor, _args: Any, kwargs: Any) -> int:
    """Scores and their use; the projections count for themselves."""
    lengths = kwargs.get("segment_lengths")
    if lengths is None and type(borders := kwargs.get("cu_seqlens")) is torch.Tensor:  # A fake one has no values.
        lengths = borders.diff().tolist()
    if lengths is None:
        rows = len(hidden) if hidden.ndim > 2 else 1
        lengths = [hidden.shape[:-1].numel() // rows] * rows
    pairs = sum(length**2 for length in lengths) // (2 if getattr(module, "is_causal", False) else 1)
    pairs //= sum(lengths) // hidden.shape[:-1].numel()  # the ranks that share the row
    return int(4 * pairs * width * (3 if output.requires_grad else 1))
