"""fields.xlsx: a row for each prediction, and a column for each field."""

import io
import re
from collections.abc import Iterable
from datetime import datetime
from functools import cache
from typing import Any

from tunebook.core.errors import InputError, log
from tunebook.extraction.schema import fields_of, require_usable
from tunebook.extraction.values import flattened, object_in, shown
from tunebook.results import require_free, write_results
from tunebook.settings.extraction import ExtractionConfig

SHEET_FILE = "fields.xlsx"
MOST_ROWS, MOST_COLUMNS, MOST_CHARACTERS, MOST_DIGITS = 2**20 - 1, 16_000, 32_767, 15  # a workbook's own limits
DOUBTFUL = "#ffe9a8"


def require_room_for_sheet(rows: int, config: ExtractionConfig) -> None:
    """Before the work."""
    require_usable(config)
    require_free(config.path("save"), [SHEET_FILE])
    if rows > MOST_ROWS:
        raise InputError(f"{SHEET_FILE} holds at most {MOST_ROWS:,} rows, and these are {rows:,}. Read them in parts")


def write_sheet(predictions: Iterable[dict[str, Any]], config: ExtractionConfig) -> None:
    write_results(folder := config.path("save"), {SHEET_FILE: _workbook(predictions, config)})
    log.info("the fields are in %s", folder / SHEET_FILE)


def _workbook(predictions: Iterable[dict[str, Any]], config: ExtractionConfig) -> bytes:
    """Doubtful values have a colour, and are named in the column `check`. A second sheet has the confidences."""
    import xlsxwriter

    rows = [
        (row, flattened(object_in(row["prediction"]) or {}) if row["values"] is not None else {}) for row in predictions
    ]
    known = [field.path for field in fields_of(config.fields_schema or {})]
    paths = [*dict.fromkeys([*known, *(path for _, values in rows for path in values)])]
    if len(paths) > MOST_COLUMNS:
        raise InputError(f"the outputs have {len(paths):,} different fields, which {SHEET_FILE} has no room for")
    book = xlsxwriter.Workbook(content := io.BytesIO())
    book.set_properties({"created": datetime(2000, 1, 1)})  # The same results give the same file.

    @cache
    def style(number_format: str, is_doubtful: bool = False) -> Any:
        return book.add_format({"num_format": number_format} | ({"bg_color": DOUBTFUL} if is_doubtful else {}))

    def write(sheet: Any, row: int, column: int, value: Any, is_doubtful: bool = False) -> None:
        """Text stays text. So does a number that a workbook would round."""
        text, number = (
            shown(value),
            isinstance(value, int | float) and re.fullmatch(r"-?(\d+)(?:\.(\d+))?", shown(value)),
        )
        if number and len(number[1] + (number[2] or "")) <= MOST_DIGITS:
            sheet.write_number(row, column, value, style(f"0.{'0' * len(number[2] or '')}".rstrip("."), is_doubtful))
        else:
            fitting = text if len(text) <= MOST_CHARACTERS else "(too long for a cell: see predictions.jsonl)"
            # The library would take a text of this form for its own markup.
            is_like_markup = fitting.startswith("<r>") and fitting.endswith("</r>")
            if is_like_markup:
                sheet.write_rich_string(row, column, fitting[:1], fitting[1:2], fitting[2:], style("@", is_doubtful))
            else:
                sheet.write_string(row, column, fitting, style("@", is_doubtful))

    values_sheet, confidences_sheet = sheets = [book.add_worksheet(name) for name in ("fields", "confidence")]
    for sheet in sheets:
        for column, title in enumerate(["document", "check", *paths]):
            sheet.write_string(0, column, title, book.add_format({"bold": True}))
        sheet.freeze_panes(1, 1)
        sheet.set_column(0, 1 + len(paths), 24)
    for number, (row, values) in enumerate(rows, start=1):
        confidences = row["confidences"]
        doubtful = [path for path in paths if confidences.get(path, 1) < config.doubt_below]
        failure = "failed: cut off" if row["reached_cap"] else "failed: not valid"
        note = (
            failure if row["values"] is None else ", ".join(doubtful) if confidences else "all: no confidence is known"
        )
        for sheet in sheets:
            write(sheet, number, 0, str(row["id"]))
            write(sheet, number, 1, note, bool(note))
        for column, path in enumerate(paths, start=2):
            write(values_sheet, number, column, values.get(path), path in doubtful)
            if path in confidences:
                confidences_sheet.write_number(number, column, confidences[path], style("0.000", path in doubtful))
    book.close()
    return content.getvalue()
