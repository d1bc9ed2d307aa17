"""Traces three layers of a run of like ones. The middle one stands for all but the first and the last."""

from collections import Counter
from collections.abc import Callable
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import nn

from tunebook.vlm.planning.tally import Tally


def _stacks(model: nn.Module) -> list[nn.ModuleList]:
    return [module for module in model.modules() if isinstance(module, nn.ModuleList)]


def shorten_stacks(model: nn.Module) -> None:
    def kind(layer: nn.Module) -> object:
        return [(weight.shape, weight.requires_grad) for weight in layer.parameters()]

    for stack in _stacks(model):
        runs = [list(run) for _, run in groupby(stack, key=kind)]
        del stack[:]
        for run in runs:
            if len(run) > 3:
                vars(run[1])["left_out"] = len(run) - 3
            stack.extend(run[:2] + run[2:][-1:])


def count_left_out_layers(model: nn.Module, tally: Tally) -> None:
    for stack in _stacks(model):
        for layer, following in pairwise(stack):
            if times := vars(layer).get("left_out"):
                _count_again(layer, following, times, tally)


def _count_again(layer: nn.Module, following: nn.Module, times: int, tally: Tally) -> None:
    """From the layer's input to the next one's, and back: so with FSDP2's hooks, and with recomputation."""
    totals, live = Counter[str](), Counter[str]()

    def start() -> None:
        nonlocal totals, live
        totals, live = tally.totals.copy(), tally.memory.now.copy()

    def end() -> None:
        tally.totals.update({name: times * total for name, total in (tally.totals - totals).items()})
        for change, kind in sorted((now - live[kind], kind) for kind, now in tally.memory.now.items()):
            tally.memory.add(kind, times * change)

    _at_input(layer, forward=start, backward=end)
    _at_input(following, forward=end, backward=start)


def _at_input(layer: nn.Module, *, forward: Callable[[], None], backward: Callable[[], None]) -> None:
    def call(self: nn.Module, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        forward()
        return plain_call(self, _OnBackward.apply(hidden, backward), *args, **kwargs)

    plain_call = type(layer).__call__
    layer.__class__ = type(type(layer).__name__, (type(layer),), {"__call__": call})


class _OnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, action: Callable[[], None]) -> torch.Tensor:
        ctx.action = action
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        ctx.action()
        return output_grads[0], None
