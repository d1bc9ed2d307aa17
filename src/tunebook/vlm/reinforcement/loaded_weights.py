"""The reference of the KL term. It differs from the model only in what trains, so only that is kept, on the host."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from tunebook.core.shards import local_part
from tunebook.model.parallel import reshard
from tunebook.model.parameters import trainable_parameters


class LoadedWeights:
    """Each rank keeps its own shards."""

    def __init__(self, model: nn.Module) -> None:
        reshard(model)
        self._model, self._weights = model, [*trainable_parameters(model).values()]
        self._others = [local_part(weight.detach()).to("cpu", copy=True) for weight in self._weights]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The trained weights come back after an error too, since they are then saved."""
        reshard(self._model)
        swapped = 0
        try:
            for number in range(len(self._weights)):
                self._swap(number)
                swapped += 1
            yield
        finally:
            for number in range(swapped):
                self._swap(number)

    @torch.no_grad()
    def _swap(self, number: int) -> None:
        own = local_part(self._weights[number])
        other, self._others[number] = self._others[number], own.to("cpu", copy=True)
        own.copy_(other)
