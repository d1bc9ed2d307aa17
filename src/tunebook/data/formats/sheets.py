"""The cells of a workbook's sheets, as they are shown. Only `workbooks` imports this, since it needs openpyxl."""

import re
import warnings
import zipfile
import zlib
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.utils.datetime import CALENDAR_MAC_1904, from_excel, to_excel
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from tunebook.core.errors import InputError
from tunebook.data.formats.limits import WORKBOOK_XML
from tunebook.data.formats.number_formats import Unclear, shown_number, shown_text

# The built-in formats 14 and 22 stand for the reader's own short date, and those that openpyxl lacks for Asian ones.
SYSTEM_DATE = "[$-F800]"
BUILT_IN = BUILTIN_FORMATS | {
    14: SYSTEM_DATE,
    22: SYSTEM_DATE,
    44: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)',
    47: "mm:ss.0",
}
PLAIN_FORMAT = re.compile(r"General|@|(#,##)?0+(\.0+)?%?")
ESCAPED_LINE_BREAK = re.compile("_x000D_(_x000A_|\n)?|_x000A_")
LAST_DAY = 2_958_465  # 9999-12-31


@dataclass(frozen=True)
class Fault:
    """In the place of a cell's text."""

    reason: str  # with {} for the cell's name
    value: str | None = None  # if only its look is unclear


@dataclass(eq=False)
class Sheet:
    title: str
    is_visible: bool
    rows: dict[int, dict[int, str | Fault]]  # the cells that are not empty, by row and column, both from 1
    hidden_rows: set[int]
    merged: list[tuple[int, int, int, int]]  # left, top, right and bottom
    is_formatted: bool  # A format does more than round a number.


def read_sheets(path: Path, titles: list[str]) -> list[Sheet]:
    """Those with these titles, or else all."""
    try:
        with zipfile.ZipFile(path) as archive:
            WORKBOOK_XML.require(path, sum(member.file_size for member in archive.infolist()))
            settings = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/workbook.xml"))
    except (zipfile.BadZipFile, zlib.error, OSError) as error:
        raise InputError(f"{path} has a password, or is no .xlsx workbook ({error}). Save it again without") from None
    is_uncalculated = bool(re.search(rb'fullCalcOnLoad="(1|true)"', settings))
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and extensions
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)) as book,
        ):
            if absent := [title for title in titles if title not in book.sheetnames]:
                raise InputError(f"{path} has no sheet {absent[0]!r}, but {', '.join(map(repr, book.sheetnames))}")
            wanted = [sheet for sheet in book.worksheets if not titles or sheet.title in titles]
            return [_Parser(sheet, is_uncalculated).read() for sheet in wanted]
    except (
        zipfile.BadZipFile,
        zlib.error,
        LookupError,
        OSError,
        OverflowError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(f"{path} is damaged, or is no .xlsx workbook ({error}). Open it, and save it again") from None


class _Parser(WorkSheetParser):
    """openpyxl's public reader either hides merged cells and hidden rows, or makes an object of each merged cell."""

    def __init__(self, sheet: Any, is_uncalculated: bool) -> None:
        super().__init__(sheet._get_source(), sheet._shared_strings, data_only=True)
        self._sheet, self._is_uncalculated, self._is_formatted = sheet, is_uncalculated, False
        book = sheet.parent
        codes = BUILT_IN | dict(enumerate(book._number_formats, start=BUILTIN_FORMATS_MAX_SIZE))
        self._codes = {number: codes.get(style.numFmtId, SYSTEM_DATE) for number, style in enumerate(book._cell_styles)}

    def read(self) -> Sheet:
        with self.source:
            rows = {number: filled for number, cells in self.parse() if (filled := dict(filter(None, cells)))}
        hidden = {int(number) for number, row in self.row_dimensions.items() if row.get("hidden") in ("1", "true")}
        merged = [each.bounds for each in self.merged_cells.mergeCell] if self.merged_cells else []
        is_visible = self._sheet.sheet_state == "visible"
        return Sheet(self._sheet.title, is_visible, dict(sorted(rows.items())), hidden, merged, self._is_formatted)

    def parse_cell(self, element: Any) -> tuple[int, str | Fault] | None:
        cell = super().parse_cell(element)
        # A program that does not calculate stores no result, or 0. An empty text is a result.
        has_no_result = cell["value"] is None and element.get("t") != "str"
        if (has_no_result or (self._is_uncalculated and cell["value"] == 0)) and element.find(FORMULA_TAG) is not None:
            return cell["column"], Fault("the formula in {} has no value; open and save the workbook")
        if cell["data_type"] == "e":
            return cell["column"], Fault(f"the cell {{}} holds the error {cell['value']}")
        if cell["value"] in (None, ""):
            return None
        return cell["column"], self._shown(cell["value"], self._codes.get(cell["style_id"] or 0, "General"))

    def _shown(self, value: Any, code: str) -> str | Fault:
        epoch = self._sheet.parent.epoch
        if isinstance(value, bool):
            return str(value).upper()
        if isinstance(value, str):
            return shown_text(ESCAPED_LINE_BREAK.sub("\n", value), code)
        number = value if isinstance(value, int | float) else to_excel(value, epoch)
        self._is_formatted |= not PLAIN_FORMAT.fullmatch(code)
        try:
            return shown_number(number, code, from_1904=epoch == CALENDAR_MAC_1904)
        except Unclear as reason:
            is_date = (code == SYSTEM_DATE or openpyxl.styles.is_date_format(code)) and 0 <= number <= LAST_DAY
            plain = str(from_excel(number, epoch) if is_date else number).removesuffix(" 00:00:00")
            return Fault(f"the cell {{}} {reason}", plain)
