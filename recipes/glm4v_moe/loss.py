"""The objective: the answers' cross-entropy or a preference between two, and the routers' balancing loss."""

import torch

from tunebook.data import MicroBatch
from tunebook.vlm import (
    Loaded,
    Preference,
    Routing,
    TextSample,
    both_answers,
    next_token_loss,
    token_log_probabilities,
    with_stand_in,
)

from .config import Config
from .data import Conversations
from .model.experts import ExpertLoad


def loss_sum(
    micro_batch: MicroBatch[TextSample],
    loaded: Loaded,
    dataset: Conversations,
    expert_load: ExpertLoad,
    preference: Preference | None,
    config: Config,
) -> torch.Tensor:
    """The step divides it by the count of supervised tokens, or of pairs, over all ranks."""
    samples = both_answers(with_stand_in(micro_batch, dataset.stand_in))
    with expert_load.recording(samples) as routing:
        if preference:
            loss = preference.loss_sum(micro_batch.samples, token_log_probabilities(loaded, samples))
        else:
            loss = next_token_loss(loaded.model, samples, loaded.dtype)
    if config.router_aux_loss and micro_batch.samples:
        count = sum(sample.count for sample in micro_batch.samples)
        loss = loss + config.router_aux_loss * count * balancing_penalty(routing)
    return loss


def balancing_penalty(routing: Routing) -> torch.Tensor:
    """The gradient of transformers' balancing loss without its value, so that the logged loss stays cross-entropy."""
    probabilities = routing.logits.softmax(dim=2)
    chosen = torch.zeros_like(probabilities).scatter_(2, probabilities.topk(routing.choices.shape[2]).indices, 1)
    rows = len(probabilities) * sum(sample.tokens for sample in routing.samples)
    shares, means = (routing.sum_by_sample(each).sum(dim=(0, 1)) / rows for each in (chosen, probabilities))
    loss = len(shares) * (shares * means).sum()
    return loss - loss.detach()
