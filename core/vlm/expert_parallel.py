"""Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to them and back."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tunebook.core.model.lora import ADAPTER

WEIGHTS = ("gate_up_proj", "down_proj")


def expert_modules(model: nn.Module) -> list[Any]:
    """transformers' fused experts: gate_up_proj [E, 2I, H] and down_proj [E, H, I]."""
    return [module for module in model.modules() if all(name in module._parameters for name in WEIGHTS)]


def split_experts(model: nn.Module, mesh: DeviceMesh) -> None:
    """Divides the experts of a model on the meta device over the ranks of `mesh`. Call this before sharding."""
    names = {module: name for name, module in model.named_modules()}
    for experts in expert_modules(model):
        for name in WEIGHTS:
            weight = getattr(experts, name)
            local = weight.new_empty(len(weight) // mesh.size(), *weight.shape[1:])
            setattr(experts, name, nn.Parameter(DTensor.from_local(local, mesh, [Shard(0)]), weight.requires_grad))

        # peft's wrappers would add their update to whole weights, so they are bypassed and their factors used here.
        path, wrappers = names[experts], []
        while path.endswith(".base_layer"):
            path = path.removesuffix(".base_layer")
            wrappers.append(model.get_submodule(path))
        experts.forward = partial(_forward, experts, wrappers, mesh)
        if wrappers:
            wrappers[-1].forward = experts.__call__


class _Exchange(torch.autograd.Function):
    """All-to-all of rows. Every rank of the group must take part, forward and backward."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _Exchange.apply(output_grads[0], *ctx.way_back), None, None, None


def _forward(
    experts: Any,
    adapters: list[Any],
    mesh: DeviceMesh,
    hidden: torch.Tensor,
    choices: torch.Tensor,
    shares: torch.Tensor,
) -> torch.Tensor:
    # hidden [T, H]; choices and shares [T, k]
    group, owned = mesh.get_group(), experts.num_experts // mesh.size()
    order = choices.flatten().argsort(stable=True)
    counts = choices.new_zeros(experts.num_experts).scatter_add_(0, choices.flatten(), torch.ones_like(order))
    arriving = torch.empty_like(counts)  # [ranks x owned]
    dist.all_to_all_single(arriving, counts, group=group)
    sent, received = torch.stack([counts, arriving]).view(2, -1, owned).sum(dim=2).tolist()

    tokens = _Exchange.apply(hidden[order // choices.shape[1]], sent, received, group)
    own_experts = torch.arange(owned, device=hidden.device).repeat(mesh.size())
    destinations = own_experts.repeat_interleave(arriving, output_size=len(tokens))
    # One more row of zeros, so that a rank which gets no token still has gradients to reduce.
    tokens = torch.cat([tokens, tokens.new_zeros(1, tokens.shape[1])])
    destinations = torch.cat([destinations, destinations.new_zeros(1)])[:, None]
    local = _local_experts(experts, adapters, mesh)
    chosen = experts.config._experts_implementation
    compute = ALL_EXPERTS_FUNCTIONS["grouped_mm" if chosen in ("auto", "eager") else chosen]
    outputs = compute(local, tokens, destinations, torch.ones_like(destinations, dtype=tokens.dtype))

    outputs = _Exchange.apply(outputs[:-1], received, sent, group)[order.argsort()]
    return (outputs.view(*choices.shape, -1) * shares[..., None]).sum(dim=1).to(hidden.dtype)


def _local_experts(experts: Any, adapters: list[Any], mesh: DeviceMesh) -> SimpleNamespace:
    """This rank's experts, in the form that transformers' expert functions take."""
    weights = {name: getattr(experts, name).to_local() for name in WEIGHTS}
    for weight in weights.values():
        if weight.requires_grad:
            # It sums the tokens of the whole group, and FSDP2 averages only over the other ranks. Its own
            # `set_gradient_divide_factor` would divide twice where that leaves one rank (torch 2.14).
            weight.register_hook(lambda gradient: gradient / mesh.size())
    count = experts.num_experts // mesh.size()
    first = mesh.get_local_rank() * count
    for adapter in adapters:
        left, right, scale = adapter.get_delta_factors(ADAPTER)
        mine, name = slice(first, first + count), adapter.parameter_name
        weights[name] = torch.baddbmm(weights[name], left[mine], right[mine], alpha=scale)
    return SimpleNamespace(**vars(experts) | weights | {"num_experts": count, "_apply_gate": experts._apply_gate})
