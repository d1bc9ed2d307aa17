"""`mfu`: the share of the devices' peak that goes into the products that a step needs."""

import torch
from torch import nn

from tunebook.hardware import ranks
from tunebook.model.flops import count_needed_flops


class Utilisation:
    def __init__(self, model: nn.Module, peak_tflops: float) -> None:
        self._flops, self._peak = 0, peak_tflops * 1e12
        count_needed_flops(model, self._add)

    def _add(self, flops: int) -> None:
        self._flops += flops

    def pop(self, seconds: float) -> float:
        """In percent, since the last call. Every rank must call this."""
        flops, self._flops = ranks.sum_over_ranks(torch.tensor(self._flops)).item(), 0
        return 100 * flops / (seconds * self._peak * ranks.world_size())
