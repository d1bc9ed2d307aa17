"""Routed experts, whole or quantised, with LoRA on their tokens: xW + s(xA)B, as three grouped products.

peft would add BA to a copy of all the experts on every call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from tunebook.hardware.memory import runs_on_cpu, to_device
from tunebook.model import nf4
from tunebook.model.experts import Experts, find_experts, lay_out_by_expert
from tunebook.model.lora import ADAPTER
from tunebook.model.parameters import CODES, SCALES
from tunebook.vlm.kernels.grouped import Groups, Product, Reorder, grouped_linear, sort_by_expert

OPERATORS = "tunebook_operators"
RANK_MULTIPLE = 8  # Grouped products need rows of a multiple of 16 bytes.
DECODED_AT_ONCE, DECODED_AT_ONCE_ON_CPU = 2**27, 2**21  # weights; on a CPU they then stay in the cache


def _sort(hidden: torch.Tensor, choices: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """A row for each choice, sorted by expert, and what `_combine` needs to undo that."""
    order, places = sort_by_expert(choices)
    return Reorder.apply(hidden, order, places), (places, order)


def _gate(module: Any, rows: torch.Tensor) -> torch.Tensor:
    return module._apply_gate(rows)


def _combine(rows: torch.Tensor, way_back: Any, shares: torch.Tensor) -> torch.Tensor:
    return (Reorder.apply(rows, *way_back).view(*shares.shape, rows.shape[1]) * shares[..., None]).sum(dim=1)


@dataclass(frozen=True)
class Operators:
    sort: Callable[..., tuple[torch.Tensor, Any]] = _sort
    grouped_linear: Product = grouped_linear
    gate: Callable[..., torch.Tensor] = _gate
    combine: Callable[..., torch.Tensor] = _combine


def use_operators(module: nn.Module, operators: Operators) -> None:
    """A device's own, for one layer's experts."""
    vars(module)[OPERATORS] = operators


def enable_routed_experts(model: nn.Module) -> None:
    """Call this after adding the adapters and quantising, and before sharding."""
    for experts in find_experts(model):
        replace_forward(experts, apply_experts)


def replace_forward(experts: Experts, forward: Callable[..., torch.Tensor]) -> None:
    """`forward` takes `experts` first, and applies the adapters itself."""
    lay_out_by_expert(experts)
    experts.module.forward = partial(forward, experts)
    if experts.adapters:
        experts.outermost.forward = experts.module.__call__


def apply_experts(
    experts: Experts,
    hidden: torch.Tensor,
    choices: torch.Tensor,
    shares: torch.Tensor,
    using: Operators | None = None,
    counts: Sequence[int] | None = None,
) -> torch.Tensor:
    """hidden [T, H]; choices and shares [T, k]. Of experts that are divided over ranks, it applies this rank's.

    `counts` are each expert's rows, if the caller has waited for them already.
    """
    module = experts.module
    operators = using or vars(module).get(OPERATORS, Operators())
    weights = {name: _own(getattr(module, name)) for name in experts.stored}
    count, dtype = len(last := weights[experts.stored[-1]]), last.dtype
    groups = Groups.of(choices, count, counts)

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        if name in weights:
            output = operators.grouped_linear(rows, weights[name].mT if module.is_transposed else weights[name], groups)
        else:
            multiply = partial(_decoded_product, operators, getattr(module, name).shape[1:], groups)
            output = nf4.Product.apply(rows, weights[name + CODES], weights[name + SCALES], multiply)
        if name not in experts.adapters:
            return output
        first, second = (_own(factor.weight).to(dtype) for factor in experts.factors(name))
        first = first.view(count, -1, first.shape[1])  # [E, r, in], and the second is [E, out, r]
        if padding := -first.shape[1] % RANK_MULTIPLE:
            first, second = functional.pad(first, (0, 0, 0, padding)), functional.pad(second, (0, padding))
        narrow = operators.grouped_linear(rows, first, groups) * experts.adapters[name].scaling[ADAPTER]
        # The sum stays in fp32 until the gate or the shares have scaled it. Rounded now, it would lose a small update.
        return output.float().add_(operators.grouped_linear(narrow, second, groups))

    rows, way_back = operators.sort(hidden.to(dtype), choices)
    rows = operators.gate(module, project(rows, "gate_up_proj")).to(dtype)
    return operators.combine(project(rows, "down_proj"), way_back, shares).to(hidden.dtype)


def _decoded_product(
    operators: Operators,
    shape: torch.Size,
    groups: Groups,
    rows: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    transposed: bool,
) -> torch.Tensor:
    """Decodes a few experts at a time, and only those that have rows."""
    output, busy = rows.new_empty(len(rows), shape[transposed]), [*groups.busy]
    size = max(1, (DECODED_AT_ONCE_ON_CPU if runs_on_cpu(rows) else DECODED_AT_ONCE) // shape.numel())
    for turn in (busy[start : start + size] for start in range(0, len(busy), size)):
        first, last, spans = turn[0], turn[-1] + 1, [groups.busy[expert] for expert in turn]
        chosen = slice(first, last) if last - first == len(turn) else to_device(torch.tensor(turn), rows.device)
        weight, own = (
            nf4.decode(codes[chosen], scales[chosen], (len(turn), *shape)),
            slice(spans[0].start, spans[-1].stop),
        )
        among = Groups(
            groups.ends[chosen] - own.start, own.stop - own.start, [span.stop - span.start for span in spans]
        )
        output[own] = operators.grouped_linear(rows[own], weight.mT if transposed else weight, among)
    return output


def _own(weight: torch.Tensor) -> torch.Tensor:
    if not isinstance(weight, DTensor):
        return weight
    own, group_size = weight.to_local(), weight.device_mesh.size()
    if own.requires_grad:
        # It sums the tokens of the whole group, and FSDP2 averages only over the other ranks. Its own
        # `set_gradient_divide_factor` would divide twice where that leaves one rank (torch 2.14).
        own.register_hook(lambda gradient: gradient / group_size)
    return own
