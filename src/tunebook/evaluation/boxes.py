"""How well two lists of boxes agree."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tunebook.core.errors import BadRow

# Of a reference. A prediction may have twice as many.
MOST_BOXES = 2000

Corners = Sequence[float]  # left, top, right, bottom


def require_scorable_boxes(expected: Sequence[Corners]) -> None:
    if len(expected) > MOST_BOXES:
        raise BadRow(f"its reference has {len(expected):,} boxes, and at most {MOST_BOXES:,} can be scored")


def mean_iou(found: Sequence[Corners], expected: Sequence[Corners]) -> float:
    """From 0 to 1. Boxes are paired for the highest sum, and one that is left over or repeated counts as 0."""
    from scipy.optimize import linear_sum_assignment

    said, wanted = Counter(map(tuple, found)), Counter(map(tuple, expected))
    if not (said and wanted) or len(found) > 2 * MOST_BOXES or len(expected) > MOST_BOXES:
        return float(said == wanted)
    # A repeat would otherwise be paired with a neighbour that it overlaps.
    distinct = [box for box, count in said.items() for _ in range(min(count, wanted[box] or 1))]
    ious = _ious(np.array(distinct, dtype=float)[:, None], np.array(expected, dtype=float)[None])
    return float(ious[linear_sum_assignment(ious, maximize=True)].sum()) / max(len(found), len(expected))


@np.errstate(all="ignore")
def _ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    overlap = _overlap(first, second)
    union = _overlap(first, first) + _overlap(second, second) - overlap
    return np.where((first == second).all(axis=-1), 1, np.nan_to_num(overlap / union))


def _overlap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    width, height = (
        (np.minimum(first[..., n + 2], second[..., n + 2]) - np.maximum(first[..., n], second[..., n])).clip(min=0)
        for n in (0, 1)
    )
    return width * height
