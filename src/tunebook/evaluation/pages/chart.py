"""The geometry of a line chart, for the page to draw as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 280, 130
MOST_POINTS, MOST_DOTS, MOST_TICKS = 300, 30, 5


@dataclass(frozen=True)
class Chart:
    """Places are inside WIDTH x HEIGHT."""

    title: str
    points: str  # "x,y x,y ..."
    top: float
    bottom: float
    first_step: float
    last_step: float
    x_label: str = "step"
    x_ticks: Sequence[tuple[float, str]] = ()
    y_ticks: Sequence[tuple[float, str]] = ()
    dots: Sequence[tuple[float, float]] = ()
    bars: Sequence[tuple[float, float, float]] = ()  # x, and the y of each end


def line_chart(
    title: str,
    pairs: Sequence[tuple[float, float]],
    intervals: Mapping[int, Sequence[float]] | None = None,
    x_label: str = "step",
) -> Chart:
    """Takes (step, value) pairs, and intervals by step. A long run is drawn as the means of equal stretches."""
    stretches = np.array_split(np.array(pairs, dtype=float), min(MOST_POINTS, len(pairs)))
    steps, values = np.array([stretch.mean(axis=0) for stretch in stretches]).T
    intervals = intervals or {}
    heights = [*values, *(end for interval in intervals.values() for end in interval)]
    low, high = min(heights), max(heights)
    across = _ticks(0, pairs[-1][0], least_gap=1)
    up = _ticks(low if intervals and low > high / 2 else min(0, low), high)  # Only close scores need magnifying.

    def x(step: float) -> float:
        return round(WIDTH * step / across[-1], 1)

    def y(value: float) -> float:
        return round(HEIGHT * (up[-1] - value) / (up[-1] - up[0]), 1)

    places = [(x(step), y(value)) for step, value in zip(steps.tolist(), values.tolist(), strict=True)]
    return Chart(
        title,
        " ".join(f"{left},{down}" for left, down in places),
        *(up[-1], up[0], pairs[0][0], pairs[-1][0], x_label),
        x_ticks=[(x(tick), f"{tick:,.0f}") for tick in across],
        y_ticks=[(y(tick), f"{tick:.6g}") for tick in up],
        dots=places if len(places) <= MOST_DOTS else (),
        bars=[(x(step), y(ends[0]), y(ends[1])) for step, ends in intervals.items()],
    )


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Round numbers that span the range."""
    wanted = max(least_gap, (high - low) / MOST_TICKS, abs(high) * 1e-4) or 1
    power = 10 ** math.floor(math.log10(wanted))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= wanted)
    first = math.floor(low / gap)
    return [gap * number for number in range(first, max(first + 1, math.ceil(high / gap - 1e-9)) + 1)]
