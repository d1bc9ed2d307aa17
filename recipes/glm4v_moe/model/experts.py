"""Watches the routers of a mixture-of-experts model, and balances their experts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.models.glm4v_moe.modeling_glm4v_moe import Glm4vMoeTextTopkRouter

from tunebook.hardware import ranks
from tunebook.vlm import Routing, TextSample
from tunebook.weights import stored_name

from ..config import Config

BIAS = "e_score_correction_bias"


class ExpertLoad:
    def __init__(self, model: PreTrainedModel, config: Config) -> None:
        self._model, self._config = model, config
        routers = {name: module for name, module in model.named_modules() if isinstance(module, Glm4vMoeTextTopkRouter)}
        self._routers = [*routers.values()]
        self._first_biases = {f"{name}.{BIAS}": getattr(router, BIAS).clone() for name, router in routers.items()}
        self._counts: torch.Tensor | None = None  # [layers, experts]

    @contextmanager
    def recording(self, samples: Sequence[TextSample]) -> Iterator[Routing]:
        """Counts the tokens that a forward pass sends to each expert."""
        routing = Routing(self._model, samples)
        with routing.recording(self._routers, with_logits=bool(self._config.router_aux_loss)):
            yield routing
        if self._routers:
            choices = routing.choices.flatten(1)
            if self._counts is None:
                self._counts = choices.new_zeros(len(choices), self._routers[0].num_experts)
            self._counts.scatter_add_(1, choices, torch.ones_like(choices))

    def end_step(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Moves the biases, and adds the step's balance to its metrics. Every rank must call this.

        `expert_max_load` is the busiest expert's tokens over the mean, averaged over layers: 1 is perfect balance.
        `experts_idle` is the percentage of experts that got no token.
        """
        if self._counts is None:
            return dict(metrics)
        counts, self._counts = ranks.sum_over_ranks(self._counts), None
        was_skipped = not math.isfinite(metrics["loss"] + metrics["grad_norm"])
        if self._config.router_bias_rate and not was_skipped:
            # In integers, so that no rounding decides on which side of the mean an expert is.
            directions = (counts.sum(dim=1, keepdim=True) - counts * counts.shape[1]).sign().float()
            for router, direction in zip(self._routers, directions, strict=True):
                getattr(router, BIAS).add_(direction, alpha=self._config.router_bias_rate)
        counts = counts.float().cpu()
        return {
            **metrics,
            "expert_max_load": (counts.amax(dim=1) / counts.mean(dim=1)).mean().item(),
            "experts_idle": 100 * (counts == 0).float().mean().item(),
        }

    def moved_biases(self) -> set[str]:
        """The names of those that an export must hold, also when they moved before this job resumed."""
        moved = (name for name, first in self._first_biases.items() if not self._model.get_buffer(name).equal(first))
        return {*map(stored_name, moved)}
