"""Watches the routers of a mixture-of-experts model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from tunebook.core.hardware import ranks


class ExpertLoad:
    """Each router returns its logits [T, experts], its weights, and its choices [T, k], as transformers' do."""

    def __init__(self, routers: Sequence[nn.Module]) -> None:
        self._routers = routers
        self._counts: dict[nn.Module, torch.Tensor] = {}

    @contextmanager
    def recording(self, tokens: int) -> Iterator[list[torch.Tensor]]:
        """Counts the first `tokens` tokens of a forward pass, and yields a list that fills with their logits."""
        all_logits = []

        def record(router: nn.Module, _inputs: Any, outputs: tuple[torch.Tensor, ...]) -> None:
            logits, choices = outputs[0][:tokens], outputs[2][:tokens].flatten()
            counts = self._counts.setdefault(router, choices.new_zeros(logits.shape[1]))
            counts.scatter_add_(0, choices, torch.ones_like(choices))
            all_logits.append(logits)

        hooks = [router.register_forward_hook(record) for router in self._routers]
        try:
            yield all_logits
        finally:
            for hook in hooks:
                hook.remove()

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
