"""95% intervals of a score, and of the difference of two. Samples of one group are drawn together.

No one method holds its level on all evaluation sets, so an interval spans those of the methods that apply.
docs/results.md has the measured coverage.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tunebook.evaluation.measures import Measure, numbered

RESAMPLES = 2000
MOST_GROUPS = 2000  # More are drawn in bundles, which vary as much in sum.
COUNTS_AT_A_TIME = 2**22
TAIL, Z = 0.025, 1.959964
# The bootstrap-t covers about two points less than it states on the skewed data that it is here for.
SKEWED_TAIL = 0.015
# A resample without the one group that has all the errors has no spread, and so an infinite t.
LARGEST_T = 12

Interval = tuple[float, float]


def score_interval(measure: Measure, groups: Sequence[str]) -> Interval | None:
    """None with fewer than two groups."""
    numbers = numbered(groups) % MOST_GROUPS
    if not (plain := _percentiles(lambda counts: measure.resampled(counts, numbers), measure, numbers)):
        return None
    found, score = [plain], measure.score()
    values, weights = measure.arrays()
    if not (measure.median or (values % 100).any()) and 0 <= score <= 100:
        # It counts events. Where few or none occur, resampling cannot show how many there could have been.
        found.append(_wilson(score, weights.sum()))
    if _is_ratio(measure) and not _are_independent_trials(measure, groups):
        found.append(_studentised(score, _influences(measure, numbers)))
    return _spanning(found, _possible(measure))


def difference_interval(first: Measure, second: Measure, groups: Sequence[str]) -> Interval | None:
    """Of `second` minus `first`, which are of the same samples and are drawn alike."""
    numbers = numbered(groups) % MOST_GROUPS
    plain = _percentiles(
        lambda counts: second.resampled(counts, numbers) - first.resampled(counts, numbers), first, numbers
    )
    if not plain:
        return None
    found, difference = [plain], second.score() - first.score()
    if are_trials := _are_trials(first) and _are_trials(second):
        found.append(_paired_wilson(second.arrays()[0] - first.arrays()[0]))
    if _is_ratio(first) and not all(_are_independent_trials(each, groups) for each in (first, second)):
        influences = _influences(second, numbers) - _influences(first, numbers)
        low, high = _studentised(difference, influences)
        if are_trials:  # No sample can lose more than another gains, so one group must not veto all the others.
            low, high = (difference, high) if difference > 0 else (low, difference)
        found += [(low, high), _heavy_tailed(difference, influences)]
    (least, most), (own_least, own_most) = _possible(first), _possible(second)
    return _spanning(found, (own_least - most, own_most - least))


def _is_ratio(measure: Measure) -> bool:
    return not measure.median and measure.classes is None


def _are_trials(measure: Measure) -> bool:
    """Whether each sample is just right or wrong."""
    values, weights = measure.arrays()
    return _is_ratio(measure) and bool(np.isin(values, (0, 100)).all() and (weights == 1).all())


def _are_independent_trials(measure: Measure, groups: Sequence[str]) -> bool:
    """Then no unseen group can weigh more than one that was seen, and Wilson's interval is enough."""
    return _are_trials(measure) and len(set(groups)) == len(groups)


def _possible(measure: Measure) -> Interval:
    """A score whose samples all look like percentages stays one."""
    values, weights = measure.arrays()
    if (values < 0).any():
        return -math.inf, math.inf
    return 0.0, 100.0 if measure.predicted or (values <= 100 * weights).all() else math.inf


def _spanning(intervals: list[Interval], bounds: Interval) -> Interval:
    low, high = np.clip([np.min(intervals), np.max(intervals)], *bounds).tolist()
    return low, high


def _draws(groups: int, rows: int = RESAMPLES // 10) -> Iterator[np.ndarray]:
    """How often each group is drawn, for `rows` resamples at a time."""
    generator = np.random.RandomState(0)
    for start in range(0, RESAMPLES, rows):
        drawn = generator.randint(groups, size=(min(rows, RESAMPLES - start), groups))
        cells = drawn + groups * np.arange(len(drawn))[:, None]
        yield np.bincount(cells.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(float)


def _percentiles(score: Callable[[np.ndarray], np.ndarray], measure: Measure, numbers: np.ndarray) -> Interval | None:
    """Hesterberg's expanded percentiles, since the plain ones are too narrow for few groups."""
    from scipy.special import ndtr, stdtrit

    if (count := len(np.unique(numbers[measure.arrays()[1] > 0]))) < 2:
        return None
    groups, classes = numbers.max() + 1, 0 if measure.classes is None else len(set(measure.classes))
    width = len(numbers) if measure.median else max(groups, classes)
    scores = np.concatenate([*map(score, _draws(groups, max(1, COUNTS_AT_A_TIME // width)))])
    if not len(scores := scores[np.isfinite(scores)]):
        return None
    tail = ndtr(math.sqrt(count / (count - 1)) * stdtrit(count - 1, TAIL))
    low, high = np.quantile(scores, [tail, 1 - tail]).tolist()
    return low, high


def _influences(measure: Measure, numbers: np.ndarray) -> np.ndarray:
    """How far each group moves a ratio, to first order. They sum to 0, and their squares to its variance."""
    values, weights = measure.arrays()
    return np.bincount(numbers, values - measure.score() * weights) / weights.sum()


def _studentised(score: float, influences: np.ndarray) -> Interval:
    """The bootstrap-t. A set that holds too few of the bad documents also varies too little, and this allows for it."""
    parts = []
    for counts in _draws(len(influences)):
        shifts = counts @ influences
        variances = counts @ influences**2 - shifts**2 / len(influences)
        parts.append(shifts / np.sqrt(variances.clip(min=np.finfo(float).tiny)))
    ratios = np.quantile(np.concatenate(parts).clip(-LARGEST_T, LARGEST_T), [1 - SKEWED_TAIL, SKEWED_TAIL])
    low, high = (score - ratios * np.linalg.norm(influences)).tolist()
    return low, high


def _heavy_tailed(score: float, influences: np.ndarray) -> Interval:
    """Student's interval with Satterthwaite's degrees of freedom, which are few when a few groups make the variance.

    Two models may each fail on documents of their own. Their difference then has two long tails, and no skew.
    """
    from scipy.special import stdtrit

    squares, count = influences**2, len(influences)
    unevenness = count * squares.var()
    freedom = min(count - 1, 2 * squares.sum() ** 2 / unevenness if unevenness else count)
    margin = float(stdtrit(freedom, 1 - TAIL)) * math.sqrt(squares.sum() * count / (count - 1))
    return score - margin, score + margin


def _wilson(percent: float, trials: float) -> Interval:
    share = percent / 100
    centre, spread = share + Z**2 / (2 * trials), Z * math.sqrt(share * (1 - share) / trials + Z**2 / (4 * trials**2))
    return 100 * (centre - spread) / (1 + Z**2 / trials), 100 * (centre + spread) / (1 + Z**2 / trials)


def _paired_wilson(changes: np.ndarray) -> Interval:
    """From the intervals of the shares that were gained and lost, so that seeing no change does not look certain."""
    gained, lost = 100 * float((changes > 0).mean()), 100 * float((changes < 0).mean())
    (least_gained, most_gained), (least_lost, most_lost) = _wilson(gained, len(changes)), _wilson(lost, len(changes))
    below = math.hypot(gained - least_gained, most_lost - lost)
    above = math.hypot(most_gained - gained, lost - least_lost)
    return gained - lost - below, gained - lost + above
