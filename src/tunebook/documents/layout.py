"""A page's lines with their places, whichever format they came in, as rows: one for the page, or one for each line."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunebook.core.errors import BadRow
from tunebook.data.fields import LeftOut
from tunebook.data.rows import Row
from tunebook.documents.cuts import Cut, Point, TurnedCut

FINDINGS = "_findings"
UNORDERED = "have text that their reading order leaves out, which is put last"
LEAST_TRANSCRIBED = 0.8  # of a page's lines. With fewer, the model would learn to leave text out.
FARTHEST = 1e7  # beyond any page in any unit, and within what Pillow draws


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """How a command wants its documents read."""

    needs_text: bool  # Otherwise they are inputs, and a PDF or a TIFF gives a row for each page.
    as_lines: bool = False  # A page with a layout gives a row for each line.
    is_inbox: bool = False  # A file of an unknown kind is tried too, so that it fails and is not just passed over.
    encoding: str | None = None
    data_dir: Path | None = None


@dataclass(frozen=True)
class Findings:
    """In a row's field `FINDINGS`: what the reader of its format knows of it."""

    cut: Cut | None = None
    notes: tuple[str, ...] = ()
    problem: BadRow | None = None


@dataclass(frozen=True)
class Line:
    text: str  # empty if it is illegible, or not transcribed
    outline: tuple[Point, ...]
    id: str | None = None
    is_doubtful: bool = False
    turns: int = field(default=0, repr=False)  # the quarter turns, clockwise, that set it upright


@dataclass(frozen=True)
class Layout:
    """Stored runs hold a digest of its `repr`, so its fields and those of `Line` keep their names."""

    form: str
    picture: str  # as the file names it
    lines: list[Line]  # in reading order
    size: Point | None = None
    # Why the order of the lines may not be the reader's, to follow "N row(s)".
    order_note: str | None = None
    other_images: tuple[str, ...] = field(default=(), repr=False)  # derived from its image, as the file names them
    # A line without text is then work that remains, and not one that was marked as illegible.
    may_be_unfinished: bool = field(default=False, repr=False)

    @property
    def fingerprint_parts(self) -> tuple[object, ...]:
        turns = [line.turns for line in self.lines]
        return (self, turns) if any(turns) else (self,)


def outline_of(numbers: Iterable[Any]) -> tuple[Point, ...]:
    """From x, y, x, y and so on. Two points are the corners of a box. Raises `ValueError`."""
    values = [*map(float, numbers)]
    if len(values) % 2 or not all(abs(value) < FARTHEST for value in values):
        raise ValueError("a line's coordinates are not pairs of x and y")
    if len(values) == 4:
        left, top, right, bottom = values
        return (left, top), (right, top), (right, bottom), (left, bottom)
    return tuple(zip(values[::2], values[1::2], strict=True))


def quarter_turns(degrees: float) -> int:
    """The nearest number of them. A slight skew stays, as it does in the scans that the model will be given."""
    if not math.isfinite(degrees):
        raise ValueError(f"{degrees} is no angle")
    return round(degrees / 90) % 4


def size_of(width: str | None, height: str | None) -> Point | None:
    """Some tools write 0 for a size that they do not know."""
    size = float(width or 0), float(height or 0)
    return size if all(0 < side < math.inf for side in size) else None


def layout_rows(layout: Layout, image: str, *, as_lines: bool, needs_text: bool) -> list[Row]:
    if not as_lines:
        return [_page_row(layout, needs_text) | {"image": image}]
    if not layout.lines:
        return [{"image": image, FINDINGS: Findings(problem=LeftOut("their page has no lines"))}]
    return [
        _line_row(line, layout, needs_text) | {"image": image, "id": f"{image}#{line.id or number}"}
        for number, line in enumerate(layout.lines, start=1)
    ]


def _page_row(layout: Layout, needs_text: bool) -> Row:
    texts = [line.text for line in layout.lines if line.text]
    if not texts:  # Tools export the pages that nobody has worked on too.
        return {FINDINGS: Findings(problem=LeftOut("their page is not transcribed") if needs_text else None)}
    if needs_text and layout.may_be_unfinished and len(texts) < LEAST_TRANSCRIBED * len(layout.lines):
        reason = "over a fifth of their page's lines are not transcribed. --layout-as lines takes the others"
        return {FINDINGS: Findings(problem=LeftOut(reason))}
    notes = [layout.order_note] if layout.order_note else []
    if len(texts) < len(layout.lines):
        notes.append("have lines that are illegible or not transcribed, which their text lacks")
    return {"text": "\n".join(texts), FINDINGS: Findings(_whole_page(layout), tuple(notes))}


def _whole_page(layout: Layout) -> Cut | None:
    """Turned so that most of its text stands upright. None if it does."""
    letters = Counter[int]()
    for line in layout.lines:
        letters[line.turns] += len(line.text)
    if not (turns := letters.most_common(1)[0][0]):
        return None
    return TurnedCut(outline_of((0, 0, *(layout.size or (FARTHEST / 2, FARTHEST / 2)))), layout.size, turns)


def _line_row(line: Line, layout: Layout, needs_text: bool) -> Row:
    problem: BadRow | None = None
    if needs_text and (line.is_doubtful or not line.text):
        problem = LeftOut("their line is illegible or not transcribed")
    elif len(line.outline) < 3:
        problem = BadRow(f"the line {line.id or repr(line.text)} has no outline that places it on {layout.picture}")
    cut = TurnedCut(line.outline, layout.size, line.turns) if line.turns else Cut(line.outline, layout.size)
    return {"text": line.text or None, FINDINGS: Findings(cut, problem=problem)}
