"""Each sample's loss, and its weight under --class-weights."""

import torch
from torch.nn import functional

from tunebook.data import MicroBatch, note_losses

from .config import Config
from .data import NO_LABEL, Images, ImageSample


class Loss:
    def __init__(self, dataset: Images, config: Config, device: torch.device) -> None:
        self.weights = None
        if config.class_weights == "balanced":
            numbers = [number for index in range(len(dataset)) for number in dataset.numbers(index)]
            counts = torch.tensor(numbers).bincount(minlength=len(dataset.classes))
            if config.multi_label:  # Within a class, the images that have it weigh as much as all others.
                weights = (len(dataset) - counts).clamp(min=1) / counts.clamp(min=1)
            else:  # All classes weigh the same, and the mean image weighs 1, so no batch needs a divisor of its own.
                weights = len(dataset) / (counts.count_nonzero() * counts.clamp(min=1))
            self.weights = weights.to(device)

    def __call__(
        self, micro_batch: MicroBatch[ImageSample], logits: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        """The sum over a micro-batch. The search for wrong labels gets the losses without their weights."""
        note_losses(micro_batch.samples, losses(logits.detach(), labels))
        return losses(logits, labels, self.weights).sum()


def losses(logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """[B]. `labels` is [B] of class numbers, or [B, classes] of zeros and ones, whose losses are averaged."""
    if labels.ndim == 1:
        return functional.cross_entropy(logits, labels, weights, ignore_index=NO_LABEL, reduction="none")
    each = functional.binary_cross_entropy_with_logits(
        logits, labels.clamp(min=0).float(), pos_weight=weights, reduction="none"
    )
    return (each * (labels != NO_LABEL)).mean(dim=1)
