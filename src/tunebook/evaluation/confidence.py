"""What the model's own probabilities tell: which predictions need no review, and which labels may be wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunebook.evaluation.measures import Measure


@dataclass(frozen=True)
class Acceptance:
    """Taking every prediction with at least this confidence. The others are in percent."""

    confidence: float
    share: float
    error_rate: float


def acceptances(confidences: Sequence[float], measure: Measure) -> list[Acceptance]:
    """One for each value that occurs, the most confident first."""
    order = np.argsort(confidences)[::-1]
    ordered, weights = np.array(confidences)[order], measure.arrays()[1][order]
    rates = measure.errors()[order].cumsum() / weights.cumsum().clip(min=1)
    ends = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], True))  # No threshold can part equal values.
    return [Acceptance(float(ordered[end]), 100 * (end + 1) / len(order), float(rates[end])) for end in ends.tolist()]


def most_within(choices: Sequence[Acceptance], error_rate: float) -> Acceptance | None:
    return next((choice for choice in reversed(choices) if choice.error_rate <= error_rate), None)


def doubtful_places(doubts: Sequence[float | None], measure: Measure) -> list[int]:
    """The wrong predictions that the model holds likelier than their references, the surest first."""
    places = [place for place in np.flatnonzero(measure.errors() > 0).tolist() if (doubts[place] or 0) > 0]
    return sorted(places, key=lambda place: -(doubts[place] or 0))
