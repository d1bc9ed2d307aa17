"""The objective: the answers' cross-entropy, or a preference between two."""

import torch

from tunebook.data import MicroBatch
from tunebook.vlm import (
    Exchanges,
    Loaded,
    Preference,
    TextSample,
    both_answers,
    next_token_loss,
    token_log_probabilities,
    with_stand_in,
)


def loss_sum(
    micro_batch: MicroBatch[TextSample], *, loaded: Loaded, dataset: Exchanges, preference: Preference | None
) -> torch.Tensor:
    """The step divides it by the count of supervised tokens, or of pairs, over all ranks."""
    samples = both_answers(with_stand_in(micro_batch, dataset.stand_in))
    if preference:
        return preference.loss_sum(micro_batch.samples, token_log_probabilities(loaded, samples))
    return next_token_loss(loaded.model, samples, loaded.dtype)
