"""Edit distances that a longer text cannot lower unless it is better, and that end soon on any text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import LCSseq, Levenshtein

from tunebook.core.errors import BadRow

# In characters. Comparing two texts takes time in the product of their lengths. A dense page has 10,000.
LONGEST_REFERENCE = 100_000
LONGEST_PREDICTION = 2 * LONGEST_REFERENCE


def require_scorable_text(reference: str) -> None:
    if len(reference) > LONGEST_REFERENCE:
        raise BadRow(
            f"its reference has {len(reference):,} characters, and at most {LONGEST_REFERENCE:,} can be scored. "
            "Split it into several rows"
        )


def count_edits(prediction: Sequence[str], reference: Sequence[str]) -> int:
    """Levenshtein's distance. Nothing counts as right in a text past its limit, unless all of it is."""
    if _are_too_long(prediction, reference):
        return 0 if prediction == reference else max(len(prediction), len(reference))
    return Levenshtein.distance(prediction, reference)


def edit_share(prediction: str, reference: str) -> float:
    """The normalised edit distance, from 0 to 1."""
    if _are_too_long(prediction, reference):
        return float(prediction != reference)
    edits, common = Levenshtein.distance(prediction, reference), LCSseq.similarity(prediction, reference)
    return float(_share(edits, common, len(reference)))


def edit_shares(predictions: Sequence[Sequence[str]], references: Sequence[Sequence[str]]) -> np.ndarray:
    """`edit_share` of each pair, as [references, predictions]. The caller bounds their size."""
    edits, common = (
        process.cdist(references, predictions, scorer=scorer, dtype=np.int32)
        for scorer in (Levenshtein.distance, LCSseq.similarity)
    )
    return _share(edits, common, np.array([*map(len, references)])[:, None])


def _are_too_long(prediction: Sequence[str], reference: Sequence[str]) -> bool:
    return len(prediction) > LONGEST_PREDICTION or len(reference) > LONGEST_REFERENCE


def _share(edits: Any, common: Any, length: Any) -> np.ndarray:
    """The usual divisor is the longer length, which junk in place of a missing character raises at no cost in edits.

    This one is the shortest that the prediction could be with so many edits and so much in common with the reference.
    The two agree unless the prediction is longer than the reference and also lacks some of it.
    """
    shortest = edits + 2 * common - length
    return np.minimum(1, edits / np.maximum(np.maximum(length, shortest), 1))
