"""What the routers of a mixture of experts do with a micro-batch, for statistics and balancing losses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from tunebook.hardware.memory import to_device
from tunebook.model.parallel import compute_device
from tunebook.vlm.forward import ELSEWHERE, token_rows
from tunebook.vlm.inputs.samples import STAND_IN, TextSample
from tunebook.vlm.parallel.collectives import Sum
from tunebook.vlm.parallel.context_parallel import context_of


class Routing:
    """Of the tokens on this rank, without padding and dummy samples."""

    def __init__(self, model: PreTrainedModel, samples: Sequence[TextSample]) -> None:
        self.samples = [sample for sample in samples if sample.index != STAND_IN]  # A dummy sample comes last.
        lengths = torch.tensor([len(sample.input_ids) for sample in self.samples], dtype=torch.long)
        rows, owners = token_rows(model, samples)[: lengths.sum()], torch.repeat_interleave(lengths)
        self._rows, self._owners = (
            to_device(each[rows != ELSEWHERE], compute_device(model)) for each in (rows, owners)
        )
        self._context = context_of(model)
        self._logits: list[torch.Tensor] = []
        self._choices: list[torch.Tensor] = []

    @contextmanager
    def recording(self, routers: Sequence[nn.Module], *, with_logits: bool) -> Iterator[None]:
        """Wraps a forward pass. Each router returns its logits [T, experts], its weights, and its choices [T, k]."""

        # It computes nothing: a recomputed block must save the same tensors as it did the first time.
        def record(_router: nn.Module, _inputs: Any, outputs: tuple[torch.Tensor, ...]) -> None:
            self._logits += [outputs[0]] * with_logits
            self._choices.append(outputs[2])

        hooks = [router.register_forward_hook(record) for router in routers]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    @property
    def logits(self) -> torch.Tensor:
        """[layers, tokens, experts]"""
        return torch.stack(self._logits)[:, self._rows]

    @property
    def choices(self) -> torch.Tensor:
        """[layers, tokens, k]"""
        return torch.stack(self._choices)[:, self._rows]

    def sum_by_sample(self, values: torch.Tensor) -> torch.Tensor:
        """From [layers, tokens, n] to [layers, samples, n], over all ranks that share the samples, which must call."""
        sums = values.new_zeros(len(values), len(self.samples), values.shape[2]).index_add(1, self._owners, values)
        return Sum.apply(sums, self._context.group) if self._context else sums
