"""What a recipe can show in the report. It gives plain text, which the page escapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tunebook.core.data.images import Media

WORST_SAMPLES = 12

# A stretch of text, and whether it is marked as right or as wrong.
Stretch = tuple[str, Literal["", "right", "wrong"]]


@dataclass(frozen=True)
class Example:
    title: str
    lines: dict[str, str | Sequence[Stretch]]
    pictures: Sequence[Media] = field(default_factory=tuple)


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    counts: list[list[int]]  # a row per true class
