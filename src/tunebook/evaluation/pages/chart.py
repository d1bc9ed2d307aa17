"""The geometry of a line chart, for the page to draw as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

WIDTH, HEIGHT = 280, 130
MOST_POINTS, MOST_DOTS, MOST_TICKS = 300, 30, 5


@dataclass(frozen=True)
class Chart:
    """Places are inside WIDTH x HEIGHT."""

    title: str
    points: str  # "x,y x,y ..."
    x_label: str = "step"
    x_ticks: Sequence[tuple[float, str]] = ()
    y_ticks: Sequence[tuple[float, str]] = ()
    dots: Sequence[tuple[float, float]] = ()
    bars: Sequence[tuple[float, float, float]] = ()  # x, and the y of each end
    lines: Mapping[str, str] = field(default_factory=dict)  # in place of `points`: several, by name


def line_chart(
    title: str,
    pairs: Sequence[tuple[float, float]],
    intervals: Mapping[int, Sequence[float]] | None = None,
    x_label: str = "step",
) -> Chart:
    """Takes (step, value) pairs, and intervals by step. A long run is drawn as the means of equal stretches."""
    return _chart(title, {"": pairs}, intervals or {}, x_label)


def overlay(title: str, series: Mapping[str, Sequence[tuple[float, float]]]) -> Chart:
    return _chart(title, series, {}, "step")


def _thinned(pairs: Sequence[tuple[float, float]]) -> list[list[float]]:
    stretches = np.array_split(np.array(pairs, dtype=float), min(MOST_POINTS, len(pairs)))
    return [stretch.mean(axis=0).tolist() for stretch in stretches]


def _chart(
    title: str,
    series: Mapping[str, Sequence[tuple[float, float]]],
    intervals: Mapping[int, Sequence[float]],
    x_label: str,
) -> Chart:
    thinned = {name: _thinned(pairs) for name, pairs in series.items()}
    last = max(pairs[-1][0] for pairs in series.values())
    heights = [
        *(value for pairs in thinned.values() for _, value in pairs),
        *(end for interval in intervals.values() for end in interval),
    ]
    low, high = min(heights), max(heights)
    across = _ticks(0, last, least_gap=1)
    up = _ticks(low if intervals and low > high / 2 else min(0, low), high)  # Only close scores need magnifying.

    def x(step: float) -> float:
        return round(WIDTH * step / across[-1], 1)

    def y(value: float) -> float:
        return round(HEIGHT * (up[-1] - value) / (up[-1] - up[0]), 1)

    places = [(x(step), y(value)) for step, value in thinned.get("", ())]
    lines = {name: " ".join(f"{x(step)},{y(value)}" for step, value in pairs) for name, pairs in thinned.items()}
    return Chart(
        title,
        lines.pop("", ""),
        x_label,
        x_ticks=[(x(tick), f"{tick:,.0f}") for tick in across],
        y_ticks=[(y(tick), f"{tick:.6g}") for tick in up],
        dots=places if len(places) <= MOST_DOTS else (),
        bars=[(x(step), y(ends[0]), y(ends[1])) for step, ends in intervals.items()],
        lines=lines,
    )


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Round numbers that span the range."""
    wanted = max(least_gap, (high - low) / MOST_TICKS, abs(high) * 1e-4) or 1
    power = 10 ** math.floor(math.log10(wanted))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= wanted)
    first = math.floor(low / gap)
    return [gap * number for number in range(first, max(first + 1, math.ceil(high / gap - 1e-9)) + 1)]
