"""A pass over some of a dataset's samples, without gradients."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from tunebook.data.batches import AllSkipped, evaluation_batches
from tunebook.data.costs import sample_costs
from tunebook.data.dataset import Dataset, growing_cache_of, records_of
from tunebook.data.samples import MicroBatch
from tunebook.data.sampling import Limits
from tunebook.settings.common import BatchSettings
from tunebook.vlm.inputs.images import encode_images
from tunebook.vlm.inputs.samples import FEATURES, TextSample
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.parallel.context_parallel import context_of


class TextDataset(Dataset[TextSample], Protocol):
    def stand_in(self, branches: frozenset[str]) -> TextSample: ...


def batches_by_length(
    dataset: TextDataset,
    indices: Sequence[int],
    config: BatchSettings,
    description: str = "evaluating",
    limits: Limits | None = None,
) -> Iterator[MicroBatch[TextSample]]:
    """The longest come first, so that a lack of memory shows at once."""
    if not indices:
        return
    costs = sample_costs(dataset, indices) if config.balance else np.ones(len(dataset))
    with suppress(AllSkipped):  # of these only
        selection = Subset(dataset, sorted(indices, key=lambda i: (-costs[i], i)), costs)
        yield from evaluation_batches(selection, config, description, limits)


def batches_in_order(
    dataset: TextDataset,
    indices: Sequence[int],
    config: BatchSettings,
    description: str = "answering",
    limits: Limits | None = None,
) -> Iterator[MicroBatch[TextSample]]:
    if indices:
        with suppress(AllSkipped):
            yield from evaluation_batches(
                Subset(dataset, [*indices], np.ones(len(dataset))), config, description, limits
            )


@dataclass
class Subset:
    dataset: TextDataset
    indices: list[int]
    costs: np.ndarray
    fingerprint: str = ""

    def __post_init__(self) -> None:
        self.records, self.growing_cache = records_of(self.dataset), growing_cache_of(self.dataset)

    def __len__(self) -> int:
        return len(self.indices)

    def cost(self, index: int) -> int:
        return int(self.costs[self.indices[index]])

    def load(self, index: int, epoch: int) -> TextSample:
        return self.dataset.load(self.indices[index], epoch)


def with_features(loaded: Loaded, samples: list[TextSample]) -> list[TextSample]:
    """The vision encoder runs once for both the loss and the generation, unless each rank takes only some images."""
    if context_of(loaded.model):
        return samples
    features = iter(encode_images(loaded.model, samples, loaded.dtype))
    return [replace(sample, media={FEATURES: next(features)}) if sample.media else sample for sample in samples]
