"""The geometry of a line chart, for the page to draw as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 300, 130
MOST_POINTS = 300


@dataclass(frozen=True)
class Chart:
    title: str
    points: str  # "x,y x,y ..." inside WIDTH x HEIGHT
    top: float
    bottom: float
    first_step: int
    last_step: int


def line_chart(title: str, pairs: Sequence[tuple[int, float]]) -> Chart:
    """Takes (step, value) pairs. A long run is drawn as the means of equal stretches."""
    stretches = np.array_split(np.array(pairs, dtype=float), min(MOST_POINTS, len(pairs)))
    steps, values = np.array([stretch.mean(axis=0) for stretch in stretches]).T
    bottom, top = min(0.0, values.min()), values.max()
    xs = WIDTH * (steps - steps[0]) / (steps[-1] - steps[0] or 1)
    ys = HEIGHT * (1 - (values - bottom) / (top - bottom or 1))
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    return Chart(title, points, float(top), float(bottom), pairs[0][0], pairs[-1][0])
