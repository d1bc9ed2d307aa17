"""What the model's own probabilities tell: which predictions need no review, and which labels may be wrong."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunebook.evaluation.intervals import Interval, score_interval
from tunebook.evaluation.measures import Measure, numbered

# The model is sure of a prediction from this confidence on, and disputes a label from these odds against it.
SURE, LEAST_DOUBT = 0.8, math.log(10)
# It is usually right if this share of its sure predictions is, of at least so many.
USUALLY, LEAST_SURE = 0.8, 10
# Beside a disputed page, one counts as right that has this share of its error rate.
NEGLIGIBLE = 0.1
# A label that so many rows have is a class, which the model may not have learned.
LEAST_IN_CLASS = 5


@dataclass(frozen=True)
class Acceptance:
    """Taking every prediction with at least this confidence. The others are in percent."""

    confidence: float
    share: float
    error_rate: float
    interval: Interval | None = None  # of the error rate


def acceptances(confidences: Sequence[float], measure: Measure) -> list[Acceptance]:
    """One for each value that occurs, the most confident first."""
    order = np.argsort(confidences)[::-1]
    ordered, weights = np.array(confidences)[order], measure.arrays()[1][order]
    rates = measure.errors()[order].cumsum() / weights.cumsum().clip(min=1)
    ends = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], True))  # No threshold can part equal values.
    return [Acceptance(float(ordered[end]), 100 * (end + 1) / len(order), float(rates[end])) for end in ends.tolist()]


def most_within(choices: Sequence[Acceptance], error_rate: float) -> Acceptance | None:
    return next((choice for choice in reversed(choices) if choice.error_rate <= error_rate), None)


def held_out_acceptances(
    confidences: Sequence[float], measure: Measure, groups: Sequence[str], error_rates: Sequence[float]
) -> dict[float, Acceptance | None]:
    """For each rate, the threshold that half of the groups suggest, and what it gives on the other half.

    On the samples that chose it, a threshold meets its rate by construction. Empty with fewer than two groups.
    """
    halves, sureness = numbered(groups) % 2, np.array(confidences)
    choosing, scoring = np.flatnonzero(halves == 0), np.flatnonzero(halves == 1)
    if not len(scoring):
        return {}
    choices = acceptances(sureness[choosing].tolist(), measure.at(choosing.tolist()))
    errors, weights = measure.errors(), measure.arrays()[1]

    def tried(choice: Acceptance | None) -> Acceptance | None:
        if choice is None or not len(taken := scoring[sureness[scoring] >= choice.confidence]):
            return None
        own = Measure(errors[taken].tolist(), weights[taken].tolist(), lower_is_better=True)
        rate = float(errors[taken].sum() / max(1, weights[taken].sum()))
        interval = score_interval(own, [groups[place] for place in taken])
        return Acceptance(choice.confidence, 100 * len(taken) / len(scoring), rate, interval)

    return {rate: tried(most_within(choices, rate)) for rate in error_rates}


def doubtful_places(rows: Sequence[Mapping[str, Any]], measure: Measure) -> list[int]:
    """The rows whose label the model is sure is wrong, the surest first. None if it is often sure and wrong."""
    rates = (measure.errors() / measure.arrays()[1].clip(min=1)).clip(max=100)
    sure = [place for place, row in enumerate(rows) if row.get("confidence", 1) >= SURE]
    if len(sure) < LEAST_SURE:
        return []
    usual = np.quantile(rates[sure], USUALLY, method="inverted_cdf")
    doubts = {place: rows[place].get("label_doubt") or 0 for place in sure if NEGLIGIBLE * rates[place] > usual}

    by_label = defaultdict(list)
    for row, rate in zip(rows, rates.tolist(), strict=True):
        by_label[repr(row.get("reference"))].append(NEGLIGIBLE * rate > usual)
    unlearned = {label for label, wrong in by_label.items() if len(wrong) >= LEAST_IN_CLASS and np.mean(wrong) > 0.5}
    named = (
        place
        for place, doubt in doubts.items()
        if doubt >= LEAST_DOUBT and repr(rows[place].get("reference")) not in unlearned
    )
    return sorted(named, key=lambda place: -doubts[place])
