"""Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to them and back."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from tunebook.model.experts import Experts, find_experts
from tunebook.vlm.kernels.grouped import Reorder, sort_by_expert
from tunebook.vlm.kernels.routed import apply_experts, replace_forward
from tunebook.vlm.parallel.collectives import Exchange


def split_experts(model: nn.Module, mesh: DeviceMesh) -> None:
    """Divides the experts and their adapters over the ranks of `mesh`. Call it on the meta device, before sharding."""
    for experts in find_experts(model):
        replace_forward(experts, partial(_forward, mesh))
        for module, name in experts.places():
            weight = getattr(module, name)
            local = weight.new_empty(len(weight) // mesh.size(), *weight.shape[1:])
            setattr(module, name, nn.Parameter(DTensor.from_local(local, mesh, [Shard(0)]), weight.requires_grad))


def _forward(
    mesh: DeviceMesh, experts: Experts, hidden: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    # hidden [T, H]; choices and shares [T, k]
    group, (order, places) = mesh.get_group(), sort_by_expert(choices)
    arriving, sent, received, counts = announce(choices, experts.module.num_experts, group)

    def send(rows: torch.Tensor) -> torch.Tensor:
        # One more row of zeros, so that a rank which gets no token still has gradients to reduce.
        return torch.cat([Exchange.apply(rows, sent, received, group), rows.new_zeros(1, rows.shape[1])])

    own_experts = torch.arange(len(arriving) // mesh.size(), device=hidden.device).repeat(mesh.size())
    destinations = own_experts.repeat_interleave(arriving, output_size=sum(received))
    destinations = torch.cat([destinations, destinations.new_zeros(1)])[:, None]
    # The shares travel too, so that an expert's output is scaled before it is rounded for the way back.
    tokens, shares = (send(Reorder.apply(rows, order, places)) for rows in (hidden, shares.reshape(-1, 1)))
    outputs = apply_experts(experts, tokens, destinations, shares, counts=[counts[0] + 1, *counts[1:]])
    outputs = Reorder.apply(Exchange.apply(outputs[:-1], received, sent, group), places, order)
    return outputs.view(*choices.shape, -1).sum(dim=1)


def announce(choices: torch.Tensor, experts: int, group: Any) -> tuple[torch.Tensor, list[int], list[int], list[int]]:
    """The rows that will arrive from each rank for each own expert.

    And from one wait for the device: the rows to send and to receive by rank, and those for each own expert.
    """
    counts = choices.new_zeros(experts).scatter_add_(0, choices.flatten(), choices.new_ones(choices.numel()))
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts, group=group)
    leaving, coming = torch.stack([counts, arriving]).view(2, group.size(), -1).cpu()
    return arriving, leaving.sum(dim=1).tolist(), coming.sum(dim=1).tolist(), coming.sum(dim=0).tolist()
