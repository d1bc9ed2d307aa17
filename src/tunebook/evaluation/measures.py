"""A score as a function of its samples, and its 95% interval by the bootstrap."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

RESAMPLES = 2000
COUNTS_AT_A_TIME = 2**22
TAIL, Z = 0.025, 1.959964

Interval = tuple[float, float]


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
    def resampled(self, counts: np.ndarray) -> np.ndarray:
        """The score with each sample taken so many times: from [resamples, samples] to [resamples]."""
        values, weights = self.arrays()
        if self.median:
            order = values.argsort()
            taken = counts[:, order].cumsum(axis=1)
            halves = taken[:, -1:] / 2
            return (values[order][(taken >= halves).argmax(1)] + values[order][(taken > halves).argmax(1)]) / 2
        if self.classes is None:
            return counts @ values / (counts @ weights)
        from scipy.sparse import csr_array

        names, numbers = np.unique([*self.classes, *(self.predicted or self.classes)], return_inverse=True)
        true, said = numbers.reshape(2, -1)

        def by_class(column: np.ndarray, classes: np.ndarray) -> np.ndarray:
            return counts @ csr_array((column, (np.arange(len(column)), classes)), shape=(len(column), len(names)))

        sizes = by_class(weights, true)  # [resamples, classes]
        divisors = sizes + by_class(weights, said) if self.predicted else sizes
        return np.nansum(by_class(values, true) / divisors, axis=1) / (sizes > 0).sum(axis=1)


def score_interval(measure: Measure, groups: Sequence[str]) -> Interval | None:
    """Samples of one group are drawn together. None with fewer than two groups."""
    found = _percentiles([measure.resampled(counts) for counts in _draws(groups)], measure, groups)
    values, weights = measure.arrays()
    if found and not (measure.median or (values % 100).any()) and (share := measure.score() / 100) <= 1:
        # It counts events. Where few or none occur, resampling cannot show how many there could have been.
        low, high = _wilson(share, weights.sum())
        return min(found[0], 100 * low), max(found[1], 100 * high)
    return found


def difference_interval(first: Measure, second: Measure, groups: Sequence[str]) -> Interval | None:
    """Of `second` minus `first`, which are of the same samples and are drawn alike."""
    return _percentiles(
        [second.resampled(counts) - first.resampled(counts) for counts in _draws(groups)], first, groups
    )


def _draws(groups: Sequence[str]) -> Iterator[np.ndarray]:
    names, numbers = np.unique(groups, return_inverse=True)
    generator, rows = np.random.RandomState(0), max(1, COUNTS_AT_A_TIME // len(numbers))
    for start in range(0, RESAMPLES, rows):
        drawn = generator.randint(len(names), size=(min(rows, RESAMPLES - start), len(names)))
        cells = drawn + len(names) * np.arange(len(drawn))[:, None]
        yield np.bincount(cells.ravel(), minlength=drawn.size).reshape(drawn.shape)[:, numbers].astype(float)


def _percentiles(parts: list[np.ndarray], measure: Measure, groups: Sequence[str]) -> Interval | None:
    """Hesterberg's expanded percentiles, since the plain ones are too narrow for few groups."""
    from scipy.special import ndtr, stdtrit

    scores, count = np.concatenate(parts), len(set(np.array(groups)[measure.arrays()[1] > 0]))
    if count < 2 or not len(scores := scores[np.isfinite(scores)]):
        return None
    tail = ndtr(math.sqrt(count / (count - 1)) * stdtrit(count - 1, TAIL))
    low, high = np.quantile(scores, [tail, 1 - tail]).tolist()
    return low, high


def _wilson(share: float, trials: float) -> Interval:
    centre, spread = share + Z**2 / (2 * trials), Z * math.sqrt(share * (1 - share) / trials + Z**2 / (4 * trials**2))
    return max(0.0, (centre - spread) / (1 + Z**2 / trials)), min(1.0, (centre + spread) / (1 + Z**2 / trials))
