"""The order in which a person reads, from places on the page, where a file's own order cannot be meant."""

import unicodedata
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from tunebook.documents.layout import Line

SPANNING = 0.9  # of a column's width


class _Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def is_above(self, other: "_Box") -> bool:
        """Beyond doubt: the boxes of slanted or handwritten lines overlap."""
        return self.top + self.bottom < 2 * other.top and other.top + other.bottom > 2 * self.bottom

    def is_beside(self, other: "_Box") -> bool:
        is_apart = self.right <= other.left or other.right <= self.left
        return is_apart and not (self.is_above(other) or other.is_above(self))


def _box(line: Line, turns: int = 0) -> _Box:
    """Once the line stands upright, and after so many more quarter turns clockwise."""
    points = line.outline
    for _ in range((line.turns + turns) % 4):
        points = tuple((-y, x) for x, y in points)
    xs, ys = zip(*points, strict=True)
    return _Box(min(xs), min(ys), max(xs), max(ys))


def down_the_column(lines: list[Line], turns: int = 0) -> list[Line]:
    """Editors put a line that was added later at the end. Lines that are not one column keep their order.

    After `turns` the lines follow each other from the top.
    """
    if not all(line.outline for line in lines):
        return lines
    boxes = [_box(line, turns) for line in lines]
    if not any(later.is_above(earlier) for earlier, later in pairwise(boxes)):
        return lines
    order = sorted(range(len(lines)), key=lambda place: boxes[place].top + boxes[place].bottom)
    lefts, _, rights, _ = zip(*boxes, strict=True)
    is_spanned = max(box.right - box.left for box in boxes) >= SPANNING * (max(rights) - min(lefts))
    has_neighbours = any(boxes[one].is_beside(boxes[other]) for one, other in pairwise(order))
    return (
        [lines[place] for place in order] if (max(lefts) < min(rights) or is_spanned) and not has_neighbours else lines
    )


def around(listed: list[Line], rest: Sequence[list[Line]]) -> tuple[list[Line], list[Line]]:
    """Of the blocks that a reading order leaves out: those above its lines, such as a header, and the others."""
    boxes = [_box(line) for line in listed if line.outline]
    highest = min(boxes, key=lambda box: box.top, default=None)
    before: list[Line] = []
    after: list[Line] = []
    for block in rest:
        is_higher = highest and all(line.outline and _box(line).is_above(highest) for line in block)
        (before if is_higher else after).extend(block)
    return before, after


def in_spoken_order(words: list[Line], is_right_to_left: bool = False) -> list[Line]:
    """Some programs list the words of a line from left to right, even in Arabic or Hebrew."""
    directions = [_direction(word.text) for word in words]
    if "R" not in directions or not all(word.outline for word in words):
        return words
    if any(later.left <= earlier.left for earlier, later in pairwise(map(_box, words))):
        return words
    is_right_to_left = is_right_to_left or directions.count("R") > directions.count("L")
    # Numbers and signs go with the words around them if those agree, and otherwise with the line.
    base, strong = "R" if is_right_to_left else "L", [(place, each) for place, each in enumerate(directions) if each]
    resolved = [each or base for each in directions]
    for (start, first), (end, last) in pairwise(strong):
        if first == last:
            resolved[start:end] = [first] * (end - start)
    runs = [
        [words[place] for place in places][:: -1 if direction == "R" else 1]
        for direction, places in groupby(range(len(words)), key=resolved.__getitem__)
    ]
    return [word for run in runs[:: -1 if is_right_to_left else 1] for word in run]


def _direction(text: str) -> str:
    """Of its first letter: "L", "R", or "" without one."""
    kinds = (unicodedata.bidirectional(character).replace("AL", "R") for character in text)
    return next((kind for kind in kinds if kind in ("L", "R")), "")
