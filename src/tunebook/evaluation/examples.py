"""What a recipe can show in the report. It gives plain text, which the page escapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from tunebook.data.media import Media

# A stretch of text, and its mark: "right", "wrong" or "".
Stretch = tuple[str, str]


@dataclass(frozen=True)
class Example:
    # How many of the worst a recipe should pick.
    SHOWN: ClassVar[int] = 12

    title: str
    lines: dict[str, str | Sequence[Stretch]]
    pictures: Sequence[Media] = field(default_factory=tuple)
    # Its place among the predictions. The report then adds its file's name, and the prediction before training.
    place: int | None = None


@dataclass(frozen=True)
class Confusion:
    """`counts` has a row per true class. For many classes, give a count for each (true, predicted) pair that occurs."""

    classes: list[str]
    counts: list[list[int]] | Mapping[tuple[int, int], int]
