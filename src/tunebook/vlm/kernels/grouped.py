"""One product for each expert, on rows that are sorted by expert, in the way that suits the device.

torch's grouped product has a kernel only for bf16 on Hopper and data-centre Blackwell. On other accelerators each call
of it waits for the device, and then launches a product for every expert, also for one without rows.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from transformers.integrations import moe

from tunebook.hardware import blocked_weights
from tunebook.hardware.products import FEWEST_WEIGHTS, add_weight_gradient, product, suits_onednn

WIDEST_NARROW = 128  # an adapter's rank
# To copy so many weights takes about as long as to wait for the device and launch each expert's product.
MOST_GATHERED = 2**27


def sort_by_expert(choices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The order of the flattened choices, and each one's place in it. An NPU sorts integers on its slow CPU cores."""
    order = choices.flatten().float().argsort(stable=True)
    return order, torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class Reorder(torch.autograd.Function):
    """Repeats each row until there are as many as places, and puts them in `order`, of which `places` is the inverse.

    Plain indexing would sort the indices again for its gradient, or add in an order that varies.
    """

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, order: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        ctx.places, ctx.copies = places, len(order) // max(1, len(rows))
        return rows.index_select(0, order // max(1, ctx.copies))

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        gradient = output_grads[0].index_select(0, ctx.places)
        return gradient.unflatten(0, (-1, ctx.copies)).sum(dim=1) if ctx.copies > 1 else gradient, None, None


def _groups_of(places: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """`bucketize`, which an NPU would run on those cores too."""
    return (places[:, None] >= ends[:-1]).sum(dim=1)


class Blocks(NamedTuple):
    """The rows in blocks of one size, each for one expert. An expert's last block is padded."""

    experts: torch.Tensor  # [blocks]
    places: torch.Tensor  # [M]: each row's place in the flattened blocks
    size: int

    def fill(self, rows: torch.Tensor) -> torch.Tensor:
        """[blocks, size, width]"""
        padded = rows.new_zeros(len(self.experts) * self.size, rows.shape[1])
        return padded.index_copy_(0, self.places, rows).view(-1, self.size, rows.shape[1])


class Groups:
    """Which of so many `rows` belong to each expert. `counts` is for a caller that has them on the host already."""

    def __init__(self, ends: torch.Tensor, rows: int, counts: Sequence[int] | None = None) -> None:
        self.ends, self.rows = ends, rows  # [E]: where each expert's rows end
        self.counts = counts

    @classmethod
    def of(cls, choices: torch.Tensor, experts: int, counts: Sequence[int] | None = None) -> "Groups":
        # Running totals by comparison: `bincount` would wait for the device.
        ends = (choices.flatten() <= torch.arange(experts, device=choices.device)[:, None]).sum(dim=1)
        return cls(ends, choices.numel(), counts)

    @cached_property
    def busy(self) -> dict[int, slice]:
        """The rows of each expert that has any. This is the one wait for the device."""
        ends = self.ends.tolist() if self.counts is None else accumulate(self.counts)
        return {expert: slice(start, end) for expert, (start, end) in enumerate(pairwise([0, *ends])) if end > start}

    @cached_property
    def starts(self) -> torch.Tensor:
        return torch.cat([self.ends.new_zeros(1), self.ends[:-1]])

    @cached_property
    def blocks(self) -> Blocks:
        """Their number is the most that any routing needs, so nothing is read back. At most a third is padding."""
        experts, rows = len(self.ends), torch.arange(self.rows, device=self.ends.device)
        size, owners = self.rows // (2 * experts) + 1, _groups_of(rows, self.ends)
        needed = (self.ends - self.starts + size - 1) // size
        ends, count = needed.cumsum(dim=0), (self.rows + experts * (size - 1)) // size
        shifts = (ends - needed) * size - self.starts
        return Blocks(_groups_of(rows[:count], ends), rows + shifts[owners], size)

    def without_idle(self, weight_grad: torch.Tensor) -> torch.Tensor:
        """No kernel promises to write the part of an expert without rows, and some leave garbage there."""
        return weight_grad.masked_fill_((self.ends == self.starts)[:, None, None], 0)


Product = Callable[[torch.Tensor, torch.Tensor, Groups], torch.Tensor]


class GroupedLinear(torch.autograd.Function):
    """Given the two products: `multiply(rows, weight, groups)` and `weight_gradient(output_grad, rows, groups)`."""

    @staticmethod
    def forward(
        ctx: Any, multiply: Product, weight_gradient: Product, rows: torch.Tensor, weight: torch.Tensor, groups: Groups
    ) -> torch.Tensor:
        # Each gradient needs the other input, so a frozen weight lets the rows go.
        rows_wanted, weight_wanted = ctx.needs_input_grad[2:4]
        ctx.save_for_backward(rows if weight_wanted else None, weight if rows_wanted else None)
        ctx.multiply, ctx.weight_gradient, ctx.groups = multiply, weight_gradient, groups
        return multiply(rows, weight, groups)

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (rows, weight), gradient = ctx.saved_tensors, output_grads[0].contiguous()
        rows_grad = None if weight is None else ctx.multiply(gradient, weight.mT, ctx.groups)
        weight_grad = None if rows is None else ctx.weight_gradient(gradient, rows, ctx.groups)
        return None, None, rows_grad, weight_grad, None


def _multiply_by_expert(rows: torch.Tensor, weight: torch.Tensor, groups: Groups) -> torch.Tensor:
    output = rows.new_empty(len(rows), weight.shape[1])
    for expert, own in groups.busy.items():
        product(rows[own], weight[expert], out=output[own])
    return output


def _gradient_by_expert(output_grad: torch.Tensor, rows: torch.Tensor, groups: Groups) -> torch.Tensor:
    gradient = rows.new_zeros(len(groups.ends), output_grad.shape[1], rows.shape[1])
    for expert, own in groups.busy.items():
        add_weight_gradient(gradient[expert], output_grad[own], rows[own])
    return gradient


def _multiply_in_blocks(rows: torch.Tensor, weight: torch.Tensor, groups: Groups) -> torch.Tensor:
    blocks = groups.blocks
    output = torch.bmm(blocks.fill(rows), weight.index_select(0, blocks.experts).mT)
    return output.flatten(0, 1).index_select(0, blocks.places)


def _gradient_in_blocks(output_grad: torch.Tensor, rows: torch.Tensor, groups: Groups) -> torch.Tensor:
    blocks = groups.blocks
    by_block = torch.bmm(blocks.fill(output_grad).mT, blocks.fill(rows)).float()
    total = by_block.new_zeros(len(groups.ends), *by_block.shape[1:])
    return total.index_add_(0, blocks.experts, by_block).to(rows.dtype)


# A product for each expert that has rows.
by_expert: Product = partial(GroupedLinear.apply, _multiply_by_expert, _gradient_by_expert)
# One batched product, for which each block gathers its expert's weight.
in_blocks: Product = partial(GroupedLinear.apply, _multiply_in_blocks, _gradient_in_blocks)


def in_kernel(rows: torch.Tensor, weight: torch.Tensor, groups: Groups) -> torch.Tensor:
    transposed = weight.mT
    if transposed.requires_grad and torch.is_grad_enabled():
        transposed.register_hook(groups.without_idle)
    return moe._grouped_mm(rows, transposed, offs=groups.ends.int())


@cache
def has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Or has nothing to wait for."""
    if device.type == "cuda" and not torch.version.hip:
        return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return device.type in ("cpu", "meta")


def grouped_linear(rows: torch.Tensor, weight: torch.Tensor, groups: Groups) -> torch.Tensor:
    """[M, out], from rows [M, in] and weight [E, out, in]."""
    if has_grouped_kernel(weight.device, weight.dtype):
        has_copies = blocked_weights.in_use.get() and weight.shape[1:].numel() >= FEWEST_WEIGHTS
        return (by_expert if has_copies or suits_onednn(weight) else in_kernel)(rows, weight, groups)
    spares_the_wait = groups.counts is None and not torch.is_grad_enabled()
    are_few = spares_the_wait and len(rows) * weight.shape[1:].numel() <= MOST_GATHERED
    return (in_blocks if are_few or min(weight.shape[1:]) <= WIDEST_NARROW else by_expert)(rows, weight, groups)
