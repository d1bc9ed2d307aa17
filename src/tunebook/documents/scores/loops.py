"""Spotting output that loops."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cache

import numpy as np

from tunebook.evaluation.edits import LONGEST_PREDICTION

# A loop is one stretch of text repeated back to back.
LOOP_REPEATS, LOOP_CHARACTERS, LONGEST_LOOP_UNIT = 5, 60, 400


def loops(prediction: str, reference: str = "") -> bool:
    return any(loop_ends(prediction, reference))


def loop_ends(prediction: str, reference: str = "") -> Iterator[int]:
    """For each loop, the length of the text at which it has become one.

    A repetition that the reference has too, such as a ruled line, is no loop.
    """
    prediction = prediction[:LONGEST_PREDICTION]

    @cache  # A loop is found again at each multiple of its unit.
    def shared(stretch: str) -> int:
        """How much of its start the reference has."""
        if stretch in reference:
            return len(stretch)
        return bisect_left(range(len(stretch)), True, key=lambda length: stretch[: length + 1] not in reference)

    codes = np.frombuffer(prediction.encode("utf-32-le"), dtype=np.uint32)
    for unit in range(1, min(LONGEST_LOOP_UNIT, len(codes) // LOOP_REPEATS) + 1):
        breaks = np.flatnonzero(np.concatenate([[True], codes[unit:] != codes[:-unit], [True]]))
        lengths, shortest = np.diff(breaks) - 1 + unit, max(LOOP_CHARACTERS, LOOP_REPEATS * unit)
        for run in np.flatnonzero(lengths >= shortest):
            start, stretch = int(breaks[run]), prediction[breaks[run] : breaks[run] + lengths[run]]
            if shared(stretch) < len(stretch):
                yield start + max(shortest, shared(stretch) + 1)
