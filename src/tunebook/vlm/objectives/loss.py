"""The log-probabilities of supervised tokens, without ever holding [tokens, vocabulary] logits."""

from collections.abc import Sequence
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel

from tunebook.data.samples import note_losses
from tunebook.hardware.memory import runs_on_cpu, to_device
from tunebook.hardware.products import add_weight_gradient, linear, product
from tunebook.model.parallel import compute_device
from tunebook.model.wrappers import language_backbone
from tunebook.vlm.forward import ELSEWHERE, model_inputs, token_rows
from tunebook.vlm.inputs.samples import TextSample
from tunebook.vlm.kernels.last_layer import skip_unread_rows
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.parallel.collectives import Sum
from tunebook.vlm.parallel.context_parallel import context_of

# Each chunk reads and writes the head's whole gradient, which an accelerator can hide only behind a large product.
LOGITS_PER_CHUNK = 2**27
LOGITS_PER_CHUNK_ON_CPU = 2**25


def _score_in_chunks(
    hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor, wanted: Sequence[bool]
) -> tuple[torch.Tensor, Any, Any]:
    """The targets' log-probabilities, and the `wanted` gradients of the weighted cross-entropy for `hidden` and `head`.

    hidden [N, H], head [V, H], targets and weights [N]. Gradients are taken while a chunk's logits are at hand.
    """
    hidden = hidden.to(head.dtype)
    hidden_grad = torch.empty_like(hidden) if wanted[0] else None
    head_grad = torch.zeros_like(head, dtype=torch.float32) if wanted[1] else None
    scores = hidden.new_empty(len(hidden), dtype=torch.float32)
    size = max(1, (LOGITS_PER_CHUNK_ON_CPU if runs_on_cpu(head) else LOGITS_PER_CHUNK) // len(head))
    buffer = head.new_empty(min(size, len(hidden)), len(head), dtype=torch.float32)
    is_half = head.dtype != torch.float32  # Then each conversion goes into the other tensor, and takes no memory.
    for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
        target, weight = targets[rows, None], weights[rows, None]
        logits, log_probabilities = product(hidden[rows], head), buffer[: len(target)]
        torch.log_softmax(log_probabilities.copy_(logits) if is_half else logits, dim=1, out=log_probabilities)
        scores[rows] = log_probabilities.gather(1, target)[:, 0]
        if any(wanted):
            # softmax minus one-hot; the weights go on the narrow side of each product.
            log_probabilities.exp_().scatter_add_(1, target, -torch.ones_like(weight))
            logits = logits.copy_(log_probabilities) if is_half else log_probabilities  # now their gradient
        if hidden_grad is not None:
            hidden_grad[rows] = product(logits, head.T) * weight
        if head_grad is not None and is_half:
            head_grad += logits.T @ (hidden[rows] * weight).to(head.dtype)
        elif head_grad is not None:
            add_weight_gradient(head_grad, logits, hidden[rows] * weight)
        del logits  # before the next ones
    return scores, hidden_grad, head_grad


class _CrossEntropy(torch.autograd.Function):
    """The weights are known beforehand, so one pass over the logits gives the sum and its gradients."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor, train: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Also returns each token's part of the sum, without a gradient."""
        wanted = [train and needed for needed in ctx.needs_input_grad[:2]]
        scores, *ctx.gradients = _score_in_chunks(hidden, head, targets, weights, wanted)
        ctx.mark_non_differentiable(parts := -scores * weights)
        return parts.sum(), parts

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if grad is None else grad.float().mul_(output_grads[0]) for grad in gradients), None, None, None


class _LogProbabilities(torch.autograd.Function):
    """Each token's weight arrives only in the backward pass, which therefore forms the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(hidden, head, targets)
        return _score_in_chunks(hidden, head, targets, torch.ones_like(targets), (False, False))[0]

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, head, targets = ctx.saved_tensors
        return *_score_in_chunks(hidden, head, targets, -output_grads[0], ctx.needs_input_grad[:2])[1:], None


def chunked_cross_entropy(
    hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    return _CrossEntropy.apply(hidden, head, targets, weights, torch.is_grad_enabled())[0]


def chunked_log_probabilities(hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return _LogProbabilities.apply(hidden, head, targets)


class _ChunkedHead(nn.Linear):
    """Under FSDP2 the weight exists only inside `forward`, so the scoring happens there."""

    def forward(self, input: torch.Tensor, targets: Any = None, weights: Any = None) -> Any:
        if targets is None:
            return linear(input, self.weight)
        if weights is None:
            return chunked_log_probabilities(input, self.weight, targets)
        return _CrossEntropy.apply(input, self.weight, targets, weights, torch.is_grad_enabled())


def enable_chunked_loss(model: PreTrainedModel) -> None:
    """Call this before sharding. A head with a bias or an adapter keeps its plain logits.

    Scoring then skips whatever the model's own `forward` does to the logits. The self-check finds models that do.
    """
    head, stock_forward = model.get_output_embeddings(), type(model).forward

    @wraps(stock_forward)
    def forward(self: PreTrainedModel, *args: Any, scoring: Any = None, **inputs: Any) -> Any:
        if scoring is None:
            return stock_forward(self, *args, **inputs)
        rows, targets, weights, logit_rows, temperature = scoring
        hidden, head = self.base_model(**inputs)[0].flatten(0, 1), self.get_output_embeddings()
        scored = hidden[rows] if temperature == 1 else hidden[rows] / temperature
        return head(scored, targets, weights), None if logit_rows is None else head(hidden[logit_rows])

    if type(head) is nn.Linear and head.bias is None:
        head.__class__ = _ChunkedHead
        model.forward = MethodType(forward, model)
        skip_unread_rows(language_backbone(model))


def token_log_probabilities(loaded: Loaded, samples: Sequence[TextSample], *, temperature: float = 1.0) -> torch.Tensor:
    """One fp32 value for each supervised token, sample after sample. Every rank must call this."""
    inputs = model_inputs(loaded.model, samples, loaded.dtype)
    return _score(loaded.model, samples, inputs, weights=None, temperature=temperature)[0]


def next_token_loss(model: PreTrainedModel, samples: Sequence[TextSample], dtype: torch.dtype) -> torch.Tensor:
    """`-(token_log_probabilities(...) * weights).sum()` with one product fewer. Every rank must call this.

    A sample's tokens weigh `sample.count` together: one each, or one in all.
    """
    return loss_and_logits(model, samples, model_inputs(model, samples, dtype))[0]


def loss_and_logits(
    model: PreTrainedModel, samples: Sequence[TextSample], inputs: dict[str, Any], logit_rows: Any = None
) -> tuple[torch.Tensor, Any]:
    """`next_token_loss`, and from the same pass the logits at these of a packed row's own tokens."""
    counts = [int(sample.supervised.sum()) for sample in samples]
    weights = torch.cat([torch.full((n,), each.count / max(1, n)) for each, n in zip(samples, counts, strict=True)])
    (loss, parts), logits = _score(model, samples, inputs, to_device(weights, compute_device(model)), logit_rows)
    note_losses(samples, torch.stack([own.sum() for own in parts.split(counts)]))
    return loss, logits


def _score(
    model: PreTrainedModel,
    samples: Sequence[TextSample],
    inputs: dict[str, Any],
    weights: torch.Tensor | None,
    logit_rows: torch.Tensor | None = None,
    temperature: float = 1.0,
) -> tuple[Any, torch.Tensor | None]:
    """The log-probabilities; or given `weights`, the loss and each token's part of it. And any logits."""
    device, supervised = compute_device(model), torch.cat([sample.supervised for sample in samples])
    # A sample's first token is never supervised, so the row before a target is in the same sample.
    rows = token_rows(model, samples)[supervised.roll(-1)]
    targets = torch.cat([sample.input_ids for sample in samples])[supervised]
    own = (rows != ELSEWHERE).nonzero()[:, 0]
    own_rows, own_targets, places = (to_device(each, device) for each in (rows[own], targets[own], own))
    scoring = own_rows, own_targets, None if weights is None else weights[places], logit_rows, temperature
    if isinstance(model.get_output_embeddings(), _ChunkedHead):
        # Several answers may follow one row, whose gradient must not be counted once for each.
        needed = to_device(torch.tensor(sorted({*rows[own].tolist()}), dtype=torch.long), device)
        needed = needed if logit_rows is None else torch.cat([needed, logit_rows])
        result, logits = model(**inputs, scoring=scoring, needed_rows=needed)
    else:
        result, logits = _score_whole_logits(model, inputs, *scoring)
    if not (context := context_of(model)):
        return result, logits
    if weights is None:
        return context.join(result, places, len(rows)), logits
    return (Sum.apply(result[0], context.group), context.join(result[1].detach(), places, len(rows))), logits


def _score_whole_logits(
    model: PreTrainedModel,
    inputs: dict[str, Any],
    rows: torch.Tensor,
    targets: torch.Tensor,
    weights: torch.Tensor | None,
    logit_rows: torch.Tensor | None,
    temperature: float,
) -> tuple[Any, torch.Tensor | None]:
    shape, further = inputs["input_ids"].shape, None
    rows = rows if logit_rows is None else torch.cat([rows, logit_rows])
    if shape[0] > 1:  # Indices would apply to each sample alike.
        rows = rows.new_zeros(shape.numel(), dtype=torch.bool).index_fill(0, rows, True).view(shape)
    logits = model(**inputs, logits_to_keep=rows).logits.flatten(0, -2).float()
    if logit_rows is not None:
        logits, further = logits[: len(targets)], logits[len(targets) :].clone()
    losses = functional.cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")
    return -losses if weights is None else ((losses * weights).sum(), losses * weights), further
