"""The rows of an Excel workbook. `book.xlsx:one:two` stands for those of its sheets."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from tunebook.core.errors import BadRow, InputError, first_few, log
from tunebook.core.files import digest, file_digest
from tunebook.data.formats.json_csv import LINES_SEARCHED_FOR_HEADER, NumberedRows, find_header, named_cells
from tunebook.data.formats.limits import WORKBOOK_CELLS

if TYPE_CHECKING:
    from tunebook.data.formats.sheets import Fault, Sheet

WITH_SHEETS = re.compile(r"(.+?\.xls[xm]):(.+)", re.IGNORECASE)
BYTES_PER_CELL = 16  # besides its text
HIDDEN_ROW = "it is hidden or filtered out. Unhide it to use it, or leave it out with --on-bad-row skip"
AS_TEXT = "Type it as text, or give it a format that leaves no doubt, such as yyyy-mm-dd for a date"

Header = tuple[int, list[str]]  # its row's number, and its names


def file_and_sheets(path: Path) -> tuple[Path, list[str]]:
    """No sheets for any other path. A sheet's name cannot hold a colon."""
    if (named := WITH_SHEETS.fullmatch(path.name)) and not path.exists():
        return path.with_name(named[1]), named[2].split(":")
    return path, []


def read_workbook(path: Path, titles: list[str], known_columns: Collection[str]) -> tuple[NumberedRows, str]:
    """The rows, and their fingerprint. With several sheets, a sheet's name is its rows' `sheet`."""
    try:
        from tunebook.data.formats.sheets import read_sheets
    except ImportError:
        raise InputError(f"reading {path} needs openpyxl: pip install openpyxl") from None
    sheets = read_sheets(path, titles)
    headers = {sheet.title: header for sheet in sheets if (header := _header(path, sheet, known_columns))}
    if not headers:
        raise InputError(f"{path}: found no header row. It should name columns such as {', '.join(known_columns)}")
    tables = [sheet for sheet in sheets if sheet.title in headers and (sheet.is_visible or titles)]
    _require_no_other_rows(path, [sheet for sheet in sheets if sheet not in tables], headers, tables)

    widths = (max(len(headers[sheet.title][1]), *row) for sheet in tables for row in sheet.rows.values())
    size = BYTES_PER_CELL * sum(widths)
    WORKBOOK_CELLS.require(path, size)
    is_merged = [_fill_merged(path, sheet, headers[sheet.title]) for sheet in tables]
    cells = (cell for sheet in tables for row in sheet.rows.values() for cell in row.values())
    WORKBOOK_CELLS.require(path, size + sum(len(cell) for cell in cells if isinstance(cell, str)))

    rows = (
        (number, _with_sheet(row, sheet.title) if len(tables) > 1 else row)
        for sheet in tables
        for number, row in _rows(sheet, headers[sheet.title], known_columns)
    )
    # Stored runs and caches know a workbook by its bytes, and have its values without formats and merges.
    is_plain = not (titles or any(is_merged) or any(sheet.is_formatted for sheet in tables))
    return rows, file_digest(path) if is_plain else digest(file_digest(path), titles)


def _with_sheet(row: dict[str, str] | BadRow, title: str) -> dict[str, str] | BadRow:
    return BadRow(f"{row} (sheet {title!r})") if isinstance(row, BadRow) else row | {"sheet": title}


def _texts(row: "dict[int, str | Fault]", width: int = 0) -> list[str]:
    cells = (row.get(column, "") for column in range(1, max(width, *row) + 1))
    return [cell if isinstance(cell, str) else cell.value or "" for cell in cells]


def _header(path: Path, sheet: "Sheet", known_columns: Collection[str]) -> Header | None:
    top = [(number - 1, "", _texts(sheet.rows[number])) for number in [*sheet.rows][:LINES_SEARCHED_FOR_HEADER]]
    found = find_header(path, top, known_columns)
    return (found[0] + 1, found[2]) if found else None


def _require_no_other_rows(
    path: Path, unread: "list[Sheet]", headers: dict[str, Header], tables: "list[Sheet]"
) -> None:
    """A sheet of notes or a list of choices has one cell in a row, where the data has several."""
    width = min(2, *(sum(map(bool, names)) for _, names in headers.values()))
    with_rows = [
        f"{sheet.title!r} ({'has no known header' if sheet.is_visible else 'is hidden'})"
        for sheet in unread
        if (
            max(sheet.rows) > headers[sheet.title][0]
            if sheet.title in headers
            else any(len(row) >= width for row in sheet.rows.values())
        )
    ]
    if with_rows:
        titles = [sheet.title for sheet in tables] or [*headers]
        raise InputError(
            f"{path}: these sheets hold rows that would not be read: {first_few(with_rows)}. To read one, unhide it "
            "and give it a header (--columns THEIRS=OURS renames a column). To go without it, name the sheets "
            f"to read, as in '{':'.join([str(path), *titles])}'"
        )
    if others := [sheet.title for sheet in unread if sheet.rows]:
        log.info("%s: these sheets hold no rows of data: %s", path, first_few(others))


def _fill_merged(path: Path, sheet: "Sheet", header: Header) -> bool:
    """Puts a merged cell's value on each of its rows. A row with nothing of its own only makes another taller."""
    numbers, filled = [*sheet.rows], 0
    named = [column for column, name in enumerate(header[1], start=1) if name]
    for left, top, right, bottom in sheet.merged:
        if top > header[0] and (value := sheet.rows.get(top, {}).get(left)):
            rows = numbers[bisect_left(numbers, top) : bisect_right(numbers, bottom)]
            columns = named[bisect_left(named, left) : bisect_right(named, right)] or [left]
            if (filled := filled + len(rows) * len(columns)) > len(numbers) * (len(header[1]) + 1):
                raise InputError(f"{path} is damaged: merged cells of its sheet {sheet.title!r} overlap")
            for number in rows:
                sheet.rows[number].update(dict.fromkeys(columns, value))
    return filled > 0


def _rows(sheet: "Sheet", header: Header, known_columns: Collection[str]) -> NumberedRows:
    from openpyxl.utils import get_column_letter

    # In another column, such as the date of the scan, a cell's look does not matter.
    used = {column for column, name in enumerate(header[1], start=1) if name in known_columns}
    for number, cells in sheet.rows.items():
        if number <= header[0]:
            continue
        row = named_cells(header[1], _texts(cells, len(header[1])))
        for column, cell in cells.items():
            if not isinstance(cell, str) and (cell.value is None or column in used):
                advice = f". {AS_TEXT}" * (cell.value is not None)
                row = BadRow(cell.reason.replace("{}", f"{get_column_letter(column)}{number}", 1) + advice)
        if row is not None:
            yield number, BadRow(HIDDEN_ROW) if number in sheet.hidden_rows else row
