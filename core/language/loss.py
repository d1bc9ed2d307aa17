"""The next-token loss of packed samples, without ever holding [tokens, vocabulary] logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel

from tunebook.core.hardware.device import to_device
from tunebook.core.language.pictures import token_inputs
from tunebook.core.language.samples import TextSample, position_ids
from tunebook.core.model.parallel import compute_device

# Each chunk reads and writes the head's whole gradient, which an accelerator can hide only behind a large product.
LOGITS_PER_CHUNK = 2**27
LOGITS_PER_CHUNK_ON_CPU = 2**25


class _ChunkedCrossEntropy(torch.autograd.Function):
    """A weighted sum of cross-entropies. Each chunk's gradients are taken while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor, train: bool
    ) -> torch.Tensor:
        # hidden [N, H], head [V, H], targets and weights [N]
        hidden = hidden.to(head.dtype)
        hidden_grad = torch.empty_like(hidden) if train and ctx.needs_input_grad[0] else None
        head_grad = torch.zeros_like(head, dtype=torch.float32) if train and ctx.needs_input_grad[1] else None
        loss = hidden.new_zeros((), dtype=torch.float32)
        size = max(1, (LOGITS_PER_CHUNK_ON_CPU if head.is_cpu else LOGITS_PER_CHUNK) // len(head))
        shape = min(size, len(hidden)), len(head)
        buffers = head.new_empty(shape), head.new_empty(shape, dtype=torch.float32)
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            target, weight = targets[rows, None], weights[rows, None]
            logits, log_probabilities = (buffer[: len(target)] for buffer in buffers)
            torch.mm(hidden[rows], head.T, out=logits)
            torch.log_softmax(logits, dim=1, dtype=torch.float32, out=log_probabilities)
            loss -= (log_probabilities.gather(1, target) * weight).sum()
            if hidden_grad is None and head_grad is None:
                continue
            # softmax minus one-hot; the weights go on the narrow side of each product.
            logits_grad = log_probabilities.exp_().scatter_add_(1, target, -torch.ones_like(weight)).to(head.dtype)
            if hidden_grad is not None:
                hidden_grad[rows] = (logits_grad @ head) * weight
            if head_grad is not None and head.dtype == torch.float32:
                head_grad.addmm_(logits_grad.T, hidden[rows] * weight)
            elif head_grad is not None:
                head_grad += logits_grad.T @ (hidden[rows] * weight).to(head.dtype)
        ctx.gradients = hidden_grad, head_grad
        return loss

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if grad is None else grad.float().mul_(output_grads[0]) for grad in gradients), None, None, None


def chunked_cross_entropy(
    hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    return _ChunkedCrossEntropy.apply(hidden, head, targets, weights, torch.is_grad_enabled())


class _LossHead(nn.Linear):
    """Returns the loss instead of logits while `goal` is set: under FSDP its weight exists only inside `forward`."""

    goal: tuple[torch.Tensor, torch.Tensor] | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.goal is None:
            return super().forward(input)
        return chunked_cross_entropy(input.flatten(0, -2), self.weight, *self.goal)


def enable_chunked_loss(model: PreTrainedModel) -> None:
    """Call this before sharding. A head with a bias or an adapter keeps the plain loss."""
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and head.bias is None:
        head.__class__ = _LossHead


def packed_inputs(model: PreTrainedModel, samples: Sequence[TextSample], dtype: torch.dtype) -> dict[str, Any]:
    """The samples as one row, for a model on which `enable_packing` was called."""
    positions = torch.cat([sample.positions for sample in samples], dim=1)
    return token_inputs(model, samples, torch.cat([sample.input_ids for sample in samples])[None], dtype) | {
        "position_ids": to_device(position_ids(positions[:, None]), compute_device(model)),
        "segment_lengths": [len(sample.input_ids) for sample in samples],
        "use_cache": False,
    }


def next_token_loss(model: PreTrainedModel, samples: Sequence[TextSample], dtype: torch.dtype) -> torch.Tensor:
    """The summed loss. A sample's tokens weigh `sample.count` together: one each, or one in all."""
    device = compute_device(model)
    target_at = torch.cat([sample.supervised for sample in samples]).nonzero().flatten()
    targets = torch.cat([sample.input_ids for sample in samples])[target_at]
    per_token = [sample.supervised * (sample.count / max(1, int(sample.supervised.sum()))) for sample in samples]
    weights = torch.cat(per_token)[target_at]
    target_at, targets, weights = (to_device(tensor, device) for tensor in (target_at, targets, weights))
    # A sample's first token is never supervised, so the position before a target is in the same sample.
    inputs = packed_inputs(model, samples, dtype) | {"logits_to_keep": target_at - 1}

    head = model.get_output_embeddings()
    if not isinstance(head, _LossHead):
        logits = model(**inputs).logits[0].float()
        return (functional.cross_entropy(logits, targets, reduction="none") * weights).sum()
    head.goal = targets, weights
    try:
        return model(**inputs).logits
    finally:
        head.goal = None
