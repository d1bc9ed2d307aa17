"""The rows of an Excel workbook."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tunebook.core.errors import BadRow, InputError, first_few, log
from tunebook.data.formats.json_csv import LINES_SEARCHED_FOR_HEADER, NumberedRows, find_header, named_cells


def workbook_rows(path: Path, known_columns: Collection[str]) -> NumberedRows:
    """Of every visible sheet that has a header. With several, a sheet's name is its rows' `sheet`."""
    try:
        import openpyxl
    except ImportError:
        raise InputError(f"reading {path} needs openpyxl: pip install openpyxl") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions
            book, formulas = (openpyxl.load_workbook(path, read_only=True, data_only=each) for each in (True, False))
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        raise InputError(f"{path} has a password, or is no .xlsx workbook ({error}). Save it again without") from None

    tables, others = {}, []
    for sheet, written in zip(book.worksheets, formulas.worksheets, strict=True):
        for each in (sheet, written):
            each.reset_dimensions()  # Some programs state them wrongly.
        rows = [[*map(_text, *cells)] for cells in zip(sheet.iter_rows(), written.iter_rows(), strict=True)]
        top = [(number, "", [*map(str, cells)]) for number, cells in enumerate(rows[:LINES_SEARCHED_FOR_HEADER])]
        header = find_header(path, top, known_columns) if sheet.sheet_state == "visible" else None
        if header:
            tables[sheet.title] = header, rows
        elif any(map(any, rows)):
            others.append(sheet.title)
    book.close()
    formulas.close()
    if not tables:
        raise InputError(f"{path}: found no header row. It should name columns such as {', '.join(known_columns)}")
    if others:
        log.warning(
            "%s: these sheets are hidden or have no known header, and are not read: %s", path, first_few(others)
        )

    for title, ((header_index, _, names), rows) in tables.items():
        for number, cells in enumerate(rows[header_index + 1 :], start=header_index + 2):
            failure = next((cell for cell in cells if isinstance(cell, BadRow)), None)
            texts = [*map(str, cells), *[""] * (len(names) - len(cells))]
            if (row := failure or named_cells(names, texts)) is not None:
                yield number, row | {"sheet": title} if len(tables) > 1 and isinstance(row, dict) else row


def _text(cell: Any, written: Any) -> str | BadRow:
    """As the sheet shows it, for plain formats of numbers."""
    value = cell.value
    if value is None:
        is_formula = written.data_type == "f"
        return (
            BadRow(f"the formula in {written.coordinate} has no value; open and save the workbook")
            if is_formula
            else ""
        )
    if cell.data_type == "e":
        return BadRow(f"the cell {cell.coordinate} holds the error {value}")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | float):
        if plain := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%)?", cell.number_format):
            decimals = len(plain[3] or "")
            width = len(plain[2]) + (decimals and decimals + 1)
            return format(value, f"0{width}{',' * bool(plain[1])}.{decimals}{plain[4] or 'f'}")
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    return str(value).replace("_x000D_", "")  # how a line break from Windows is stored
