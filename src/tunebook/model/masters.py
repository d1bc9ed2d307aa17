"""Mixed precision on one device. What trains stays in fp32, and each unit casts its own for the length of a call.

Frozen weights are stored in the compute dtype already, and are never copied. Autocast would not do: it does not reach
grouped matrix products, and it would round the routers.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


class Masters:
    """Some fp32 parameters, each given by its module and its name there."""

    def __init__(self, places: Sequence[tuple[Any, str]], dtype: torch.dtype) -> None:
        self._places, self._dtype = places, dtype
        self._put_aside: list[list[torch.Tensor]] = []  # a stack, since calls may nest

    def cast(self, *_: Any) -> None:
        weights = [module._parameters[name] for module, name in self._places]
        self._put_aside.append(weights)
        copies = {weight: weight.to(self._dtype) for weight in dict.fromkeys(weights)}  # one for tied weights
        self._put([copies[weight] for weight in weights])

    def restore(self, *_: Any) -> None:
        if self._put_aside:  # It is empty if an earlier hook raised.
            self._put(self._put_aside.pop())

    def _put(self, weights: Sequence[torch.Tensor]) -> None:
        for (module, name), weight in zip(self._places, weights, strict=True):
            module._parameters[name] = weight

    @contextmanager
    def held_cast(self) -> Iterator[None]:
        self.cast()
        try:
            yield
        finally:
            self.restore()


def cast_masters(
    model: Any, units: Collection[nn.Module], dtype: torch.dtype, keep_fp32: Collection[nn.Module]
) -> Masters:
    """Call this after `enable_recompute`. Returns the masters of all units."""
    seen: dict[tuple[nn.Module, str], None] = {}
    for unit in reversed(list(model.modules())):  # inner ones first
        if not (unit is model or unit in units or isinstance(unit, GradientCheckpointingLayer)):
            continue
        places = [
            (module, name)
            for module in unit.modules()
            for name, weight in module.named_parameters(recurse=False)
            if weight.dtype == torch.float32 and module not in keep_fp32 and (module, name) not in seen
        ]
        seen |= dict.fromkeys(places)
        if places:
            _cast_during_calls(unit, Masters(places, dtype))
    return Masters(list(seen), dtype)


def _cast_during_calls(unit: Any, masters: Masters) -> None:
    unit.register_forward_pre_hook(masters.cast, prepend=True)
    unit.register_forward_hook(masters.restore, always_call=True)
    if getattr(unit, "gradient_checkpointing", False):  # Recomputation calls no hooks.
        checkpoint = unit._gradient_checkpointing_func
        unit._gradient_checkpointing_func = lambda forward, *args: checkpoint(masters.held_cast()(forward), *args)
