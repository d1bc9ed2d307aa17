"""Running an evaluation on all ranks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from tunebook.evaluation.subjects import Subject
from tunebook.hardware import ranks
from tunebook.model.parallel import compute_device, holding_weights, mixed_precision


@contextmanager
def evaluating(model: nn.Module, dtype: torch.dtype) -> Iterator[torch.device]:
    """No dropout, no gradients, and the precision of training. Yields the model's device."""
    device = compute_device(model)
    model.eval()
    with torch.no_grad(), mixed_precision(model, device, dtype), holding_weights(model):
        yield device


def gather_subjects(indices: Iterable[int], describe: Callable[[int], Subject]) -> list[Subject]:
    """The ranks share the work, which reads every image. Every rank must call this."""
    share = [*enumerate(indices)][ranks.rank() :: ranks.world_size()]
    return [*ranks.gather_by_index({place: describe(index) for place, index in share}).values()]
