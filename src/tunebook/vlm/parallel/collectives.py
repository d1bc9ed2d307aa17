"""Collectives with gradients. Every rank of the group must take part, forward and backward.

torch has deprecated its public ones, in favour of a private module.
"""

from typing import Any

import torch
import torch.distributed as dist


class Exchange(torch.autograd.Function):
    """All-to-all of rows [N, width], given how many go to each rank and come from each."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return Exchange.apply(output_grads[0], *ctx.way_back), None, None, None


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return Sum.apply(output_grads[0], ctx.group), None
