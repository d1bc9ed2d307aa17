"""Where the cells of a page's tables lie."""

from collections.abc import Callable
from typing import NamedTuple

from lxml import etree

from tunebook.documents.scores.tables import MOST_ELEMENTS, find_tables, spans_of


class Cell(NamedTuple):
    text: str
    rows: range
    columns: range


def _overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


# Whether the second cell lies so, seen from the first. A table may have several rows or columns of headings.
RELATIONS: dict[str, Callable[[Cell, Cell], bool]] = {
    "up": lambda cell, other: other.rows.stop == cell.rows.start and _overlap(cell.columns, other.columns),
    "down": lambda cell, other: other.rows.start == cell.rows.stop and _overlap(cell.columns, other.columns),
    "left": lambda cell, other: other.columns.stop == cell.columns.start and _overlap(cell.rows, other.rows),
    "right": lambda cell, other: other.columns.start == cell.columns.stop and _overlap(cell.rows, other.rows),
    "top_heading": lambda cell, other: other.rows.stop <= cell.rows.start and _overlap(cell.columns, other.columns),
    "left_heading": lambda cell, other: other.columns.stop <= cell.columns.start and _overlap(cell.rows, other.rows),
}


def tables_in(page: str) -> list[list[Cell]]:
    """In HTML or Markdown. A page past the limit for predictions has none."""
    return [_cells(table.element) for table in find_tables(page, 2 * MOST_ELEMENTS) or ()]


def _cells(table: etree._Element) -> list[Cell]:
    cells: list[Cell] = []
    reaching: list[Cell] = []  # into this row, from those above
    for number, row in enumerate(table.iter("tr")):
        reaching = sorted((cell for cell in reaching if number in cell.rows), key=lambda cell: -cell.columns.start)
        column, taken = 0, reaching[:]
        for element in row.iterchildren("td"):
            while taken and taken[-1].columns.start <= column:
                column = max(column, taken.pop().columns.stop)
            width, height = (max(1, span) for span in spans_of(element))
            for line_break in element.iter("br"):
                line_break.text = " "
            cells.append(
                Cell("".join(element.itertext()), range(number, number + height), range(column, column + width))
            )
            reaching.append(cells[-1])
            column += width
    return cells
