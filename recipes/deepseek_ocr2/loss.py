"""The objective: the text's cross-entropy or a preference between two, and DeepSeek's balancing loss."""

import torch
from torch import nn
from transformers.models.deepseek_ocr2.modeling_deepseek_ocr2 import DeepseekOcr2TextTopkRouter

from tunebook.data import Batch, MicroBatch
from tunebook.hardware import to_device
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
from .data import Pages


def loss_sum(
    batch: Batch[TextSample],
    micro_batch: MicroBatch[TextSample],
    *,
    loaded: Loaded,
    dataset: Pages,
    routers: list[nn.Module],
    preference: Preference | None,
    config: Config,
) -> torch.Tensor:
    """The step divides it by the count of supervised tokens, or of pairs, over all ranks."""
    samples = both_answers(with_stand_in(micro_batch, dataset.stand_in))
    routing = Routing(loaded.model, samples)
    with routing.recording(routers, with_logits=True):
        if preference:
            loss = preference.loss_sum(micro_batch.samples, token_log_probabilities(loaded, samples))
        else:
            loss = next_token_loss(loaded.model, samples, loaded.dtype)
    if routers and micro_batch.samples:  # This one is a mean over the step's answers.
        answers = batch.samples * (2 if preference else 1)
        loss = loss + config.router_aux_loss * batch.count / answers * balancing_penalty(routing)
    return loss


def find_routers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, DeepseekOcr2TextTopkRouter)]


def balancing_penalty(routing: Routing) -> torch.Tensor:
    """Summed over layers and samples: its gradient without its value, so that the logged loss stays the cross-entropy.

    A sample's loss is the sum over experts of their load, where 1 is even, times their mean probability.
    transformers' decoder leaves it out.
    """
    probabilities, choices = routing.logits.softmax(dim=2), routing.choices
    chosen = torch.zeros_like(probabilities).scatter_(2, choices, probabilities.shape[2] / choices.shape[2])
    lengths = to_device(torch.tensor([[sample.tokens] for sample in routing.samples]), chosen.device)
    loads, means = (routing.sum_by_sample(each) / lengths for each in (chosen, probabilities))
    loss = (loads * means).sum()
    return loss - loss.detach()
