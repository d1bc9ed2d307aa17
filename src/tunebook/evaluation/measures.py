"""A score as a function of its samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Measure:
    """A score is the sum of the samples' `values` over the sum of their `weights`, which are 1 unless given.

    With `classes` it is the mean of that ratio over the classes. With `median` it is the median of the values.
    A sample also weighs in its `predicted` class, if that is given, as an F1 needs.
    """

    values: Sequence[float]
    weights: Sequence[float] | None = None
    lower_is_better: bool = False
    classes: Sequence[str] | None = None
    median: bool = False
    predicted: Sequence[str] | None = None

    @classmethod
    def of_field(cls, rows: Sequence[Mapping[str, Any]], name: str, **options: Any) -> "Measure":
        """The mean of a field, over the rows that have it."""
        return cls([row.get(name, 0) for row in rows], [int(name in row) for row in rows], **options)

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        weights = np.ones(len(self.values)) if self.weights is None else self.weights
        return np.asarray(self.values, dtype=float), np.asarray(weights, dtype=float)

    def errors(self) -> np.ndarray:
        """For a rate in percent: the `values` of the rate at which it fails."""
        values, weights = self.arrays()
        return values if self.lower_is_better else 100 * weights - values

    def at(self, places: Sequence[int]) -> "Measure":
        columns = {name: getattr(self, name) for name in ("values", "weights", "classes", "predicted")}
        picked: dict[str, Any] = {name: own and [own[place] for place in places] for name, own in columns.items()}
        return replace(self, **picked)

    def score(self) -> float:
        return float(self.resampled(np.ones((1, len(self.values))))[0])

    @np.errstate(invalid="ignore", divide="ignore")
    def resampled(self, counts: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        """The score with each group taken so many times: from [resamples, groups] to [resamples].

        `groups` has the number of each sample's group. Without it, each sample is a group.
        """
        values, weights = self.arrays()
        groups = np.arange(len(values)) if groups is None else groups
        if self.median:
            order = values.argsort()
            taken = counts[:, groups[order]].cumsum(axis=1)
            halves = taken[:, -1:] / 2
            return (values[order][(taken >= halves).argmax(1)] + values[order][(taken > halves).argmax(1)]) / 2
        if self.classes is None:
            return counts @ np.bincount(groups, values) / (counts @ np.bincount(groups, weights))
        from scipy.sparse import csr_array

        numbers = numbered([*self.classes, *(self.predicted or self.classes)])
        true, said = numbers.reshape(2, -1)

        def by_class(column: np.ndarray, classes: np.ndarray) -> np.ndarray:
            return counts @ csr_array((column, (groups, classes)), shape=(counts.shape[1], numbers.max() + 1))

        sizes = by_class(weights, true)  # [resamples, classes]
        divisors = sizes + by_class(weights, said) if self.predicted else sizes
        return np.nansum(by_class(values, true) / divisors, axis=1) / (sizes > 0).sum(axis=1)


def numbered(names: Sequence[str]) -> np.ndarray:
    """Each name's place among the sorted distinct ones. numpy's own would pad them all to the longest."""
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    return np.array([numbers[name] for name in names], dtype=int)
