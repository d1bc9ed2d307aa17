"""The no-answer threshold with the best F1, and what it gains on questions that had no part in choosing it."""

from collections.abc import Sequence

import numpy as np

FOLDS = 10


def threshold_scores(
    null_odds: Sequence[float], answering: Sequence[float], abstaining: Sequence[float], passages: Sequence[str]
) -> dict[str, float]:
    """From each question's F1 with its best span and with no answer. Nothing, if there is only one passage.

    `best_f1` scores each tenth of the passages with the threshold that is best for the rest.
    """
    odds, gains = np.array(null_odds), np.subtract(answering, abstaining)
    folds = np.unique(passages, return_inverse=True)[1] % FOLDS
    if not folds.any():
        return {}
    thresholds = np.array([_best(odds[folds != fold], gains[folds != fold]) for fold in range(folds.max() + 1)])
    held_out = np.where(odds > thresholds[folds], abstaining, answering)
    return {"best_f1": float(held_out.mean()), "best_f1_threshold": _best(odds, gains)}


def _best(odds: np.ndarray, gains: np.ndarray) -> float:
    """Halfway between two questions' odds, so that rounding moves neither across it. Of equals, the nearest to 0."""
    values, numbers = np.unique(odds, return_inverse=True)
    totals = np.concatenate([[0], np.bincount(numbers, gains).cumsum()])
    candidates = np.concatenate([[min(0, values[0] - 1)], (values[:-1] + values[1:]) / 2, [max(0, values[-1] + 1)]])
    return float(min(candidates[np.isclose(totals, totals.max(), rtol=0)], key=abs))
