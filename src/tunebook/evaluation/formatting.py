"""Scores as text."""

from collections.abc import Mapping, Sequence
from typing import Any

Intervals = Mapping[str, Sequence[float]]


def format_number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def format_interval(interval: Sequence[float] | None) -> str:
    return f"[{interval[0]:.4g}, {interval[1]:.4g}]" if interval else ""


def format_scores(scores: Mapping[str, Any], intervals: Intervals | None = None) -> str:
    return "  ".join(
        f"{name} {format_number(value)} {format_interval((intervals or {}).get(name))}".rstrip()
        for name, value in scores.items()
    )
