"""Watches the routers of a mixture-of-experts model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.models.glm4v_moe.modeling_glm4v_moe import Glm4vMoeTextTopkRouter, load_balancing_loss_func

from tunebook.core.hardware import ranks, to_device
from tunebook.core.vlm import STAND_IN, TextSample, token_rows


class ExpertLoad:
    """Each router returns its logits [T, experts], its weights, and its choices [T, k]."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._routers = [module for module in model.modules() if isinstance(module, Glm4vMoeTextTopkRouter)]
        self._counts: dict[nn.Module, torch.Tensor] = {}

    @contextmanager
    def recording(self, samples: Sequence[TextSample]) -> Iterator[list[torch.Tensor]]:
        """Counts a forward pass's tokens, but not a stand-in's, and yields a list that fills with their logits."""
        all_logits: list[torch.Tensor] = []
        tokens = sum(sample.tokens for sample in samples if sample.index != STAND_IN)  # A stand-in comes last.
        rows = to_device(token_rows(self._model, samples)[:tokens], next(self._model.buffers()).device)

        def record(router: nn.Module, _inputs: Any, outputs: tuple[torch.Tensor, ...]) -> None:
            logits, choices = outputs[0], outputs[2][rows].flatten()
            counts = self._counts.setdefault(router, choices.new_zeros(logits.shape[1]))
            counts.scatter_add_(0, choices, torch.ones_like(choices))
            all_logits.append(logits)

        hooks = [router.register_forward_hook(record) for router in self._routers]
        try:
            yield all_logits
            # Not in the hook: a recomputed block must save the same tensors as it did the first time.
            all_logits[:] = [logits[rows] for logits in all_logits]
        finally:
            for hook in hooks:
                hook.remove()

    def penalty(self, router_logits: list[torch.Tensor]) -> torch.Tensor:
        """The balancing loss's gradient without its value, so that the logged loss stays the cross-entropy."""
        sizes = self._model.config.text_config
        loss = load_balancing_loss_func(tuple(router_logits), sizes.n_routed_experts, sizes.num_experts_per_tok)
        return loss - loss.detach()

    def pop_metrics(self) -> dict[str, float]:
        """The balance since the last call, over all ranks, each of which must call this.

        `expert_max_load` is the busiest expert's tokens over the mean, averaged over layers: 1 is perfect balance.
        `experts_idle` is the percentage of experts that got no token.
        """
        if not self._counts:
            return {}
        counts = ranks.sum_over_ranks(torch.stack([*self._counts.values()])).float().cpu()  # [layers, experts]
        self._counts = {}
        return {
            "expert_max_load": (counts.amax(dim=1) / counts.mean(dim=1)).mean().item(),
            "experts_idle": 100 * (counts == 0).float().mean().item(),
        }
