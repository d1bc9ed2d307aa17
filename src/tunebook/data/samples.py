"""A loaded sample, and what a step gets."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from tunebook.core.errors import log

# What training had of an evaluated sample: nothing, one of its images or passages, or its whole input.
NEW, SHARED, TRAINED_ON = range(3)


@dataclass(frozen=True)
class DataSources:
    """Where a dataset's samples come from. A dataset offers it as `sources`."""

    names: list[str]
    numbers: np.ndarray  # for each sample, its place in `names`
    familiar: np.ndarray | None = None  # for each held-out sample: NEW, SHARED or TRAINED_ON

    def of(self, records: Sequence[int] | np.ndarray) -> "DataSources":
        """For a dataset whose samples come from these records."""
        return DataSources(self.names, self.numbers[records], None if self.familiar is None else self.familiar[records])

    def scores(
        self, rows: Mapping[int, dict[str, Any]], score: Callable[[list[dict[str, Any]]], Mapping[str, Any]]
    ) -> dict[str, Any]:
        """With several sources: `score` of each one's rows as `source/score`, and each row gets its `source`.

        If training had an image or a passage of some rows, the others are also scored alone, as `unseen/score`.
        """
        by_name: dict[str, list[dict[str, Any]]] = {name: [] for name in self.names}
        for index, row in rows.items() if len(self.names) > 1 else ():
            row["source"] = self.names[self.numbers[index]]
            by_name[row["source"]].append(row)
        counts = {}
        if self.familiar is not None and (kinds := self.familiar[[*rows]]).any():
            by_name["unseen" if "unseen" not in by_name else "all unseen"] = [*compress(rows.values(), kinds == NEW)]
            counts = {"trained_on": int(count)} if (count := (kinds == TRAINED_ON).sum()) else {}
        return counts | {
            f"{name}/{key}": value for name, own in by_name.items() if own for key, value in score(own).items()
        }


@dataclass(kw_only=True)
class Sample:
    """What the toolkit needs to know of a loaded sample. A recipe adds its tensors in a subclass."""

    index: int
    tokens: int
    # Its share of the loss's divisor: its supervised tokens, or 1.
    count: int = 1
    # The optional parts of the model that it passes through, such as a vision encoder.
    branches: frozenset[str] = frozenset()
    cut_tokens: int = 0
    # What was cut or left out of it. Each note is counted in the log.
    notes: tuple[str, ...] = ()
    # The sides of its most shrunken image, as a share of the file's. The log sums these up.
    image_scale: float = 1.0
    # Set by the toolkit and by `note_losses`, for each source's loss.
    source: int = 0
    loss: torch.Tensor | None = None


def note_losses(samples: Sequence[Sample], losses: torch.Tensor) -> torch.Tensor:
    """Takes each sample's summed loss, with any further rows for padding, and returns their sum."""
    for sample, loss in zip(samples, losses.detach(), strict=False):
        sample.loss = loss
    return losses.sum()


def log_shrinking(percentages: Counter[int]) -> None:
    """Takes the numbers of samples by their `image_scale` in percent."""
    if scales := sorted(percentage for percentage in percentages if percentage < 100):
        counts = np.cumsum([percentages[scale] for scale in scales])
        median = scales[int(counts.searchsorted(counts[-1] / 2))]
        log.info(
            "%d of %d sample(s) had an image shrunk, to a median of %d%% of its width and height (least: %d%%)",
            *(counts[-1], percentages.total(), median, scales[0]),
        )


S = TypeVar("S", bound=Sample)


@dataclass
class MicroBatch(Generic[S]):
    """It may have no samples. The forward pass must still happen, and add nothing to the loss."""

    samples: list[S]
    # The branches that any rank takes in this forward pass. A sharded model needs all ranks to take them.
    branches: frozenset[str] = frozenset()


@dataclass
class Batch(Generic[S]):
    """This rank's part of a step, with totals over all ranks."""

    step: int
    micro_batches: list[MicroBatch[S]]
    samples: int
    tokens: int
    count: int
    # Under a limit in tokens: the percentage of all ranks' micro-batches that samples fill.
    fill: float | None = None
    sources: Sequence[str] = ()  # their names, if there are several
    copies: int = 1  # So many ranks have each sample, and each of them computes its whole loss.
