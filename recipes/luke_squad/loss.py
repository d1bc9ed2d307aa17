"""The objective."""

import torch
from torch.nn import functional

NO_TARGET = -100


def span_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """For each window, the mean of the start's and the end's cross-entropy. `targets` is [2, B]."""
    losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=NO_TARGET, reduction="none")
    return losses.view_as(targets).mean(dim=0)
