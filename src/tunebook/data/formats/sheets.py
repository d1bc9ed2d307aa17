"""The cells of a workbook's sheets, as they are shown. Only `workbooks` imports this, since it needs openpyxl."""

import re
import warnings
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format
from openpyxl.utils.datetime import CALENDAR_MAC_1904, from_excel, to_excel
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.xml.constants import ARC_STYLE
from openpyxl.xml.functions import fromstring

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
DAMAGE = (zipfile.BadZipFile, zlib.error, LookupError, OSError, OverflowError, SyntaxError, TypeError, ValueError)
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
        book = ExcelReader(path, keep_links=False)
    except (zipfile.BadZipFile, OSError) as error:
        raise InputError(f"{path} has a password, or is no .xlsx workbook ({error}). Save it again without") from None
    try:
        with book.archive, warnings.catch_warnings(action="ignore"):  # of extensions
            WORKBOOK_XML.require(path, sum(member.file_size for member in book.archive.infolist()))
            book.read_manifest()
            book.read_strings()
            book.read_workbook()
            parts = {sheet.name: (sheet.state == "visible", link.target) for sheet, link in book.parser.find_sheets()}
            if absent := [title for title in titles if title not in parts]:
                raise InputError(f"{path} has no sheet {absent[0]!r}, but {', '.join(map(repr, parts))}")
            codes = _format_codes(book)
            return [
                _Parser(book, part, codes).read(title, is_visible)
                for title, (is_visible, part) in parts.items()
                if not titles or title in titles
            ]
    except DAMAGE as error:
        raise InputError(f"{path} is damaged, or is no .xlsx workbook ({error}). Open it, and save it again") from None


def _format_codes(book: ExcelReader) -> dict[int, str]:
    """By a cell's style. openpyxl would turn a built-in format that it lacks into General."""
    if ARC_STYLE not in book.valid_files:
        return {}
    styles = fromstring(book.archive.read(ARC_STYLE))
    own = {int(each.get("numFmtId")): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/{*}numFmt")}
    codes, numbers = BUILT_IN | own, (int(each.get("numFmtId", 0)) for each in styles.iterfind("{*}cellXfs/{*}xf"))
    return {style: codes.get(number, SYSTEM_DATE) for style, number in enumerate(numbers)}


class _Parser(WorkSheetParser):
    """`load_workbook` either hides merged cells and hidden rows, or makes an object of each merged cell."""

    def __init__(self, book: ExcelReader, part: str, codes: dict[int, str]) -> None:
        super().__init__(book.archive.open(part), book.shared_strings, data_only=True, epoch=book.wb.epoch)
        self._codes, self._is_formatted = codes, False
        settings = book.archive.read(book.parser.workbook_part_name)
        self._is_uncalculated = bool(re.search(rb'fullCalcOnLoad="(1|true)"', settings))

    def read(self, title: str, is_visible: bool) -> Sheet:
        with self.source:
            rows = {number: filled for number, cells in self.parse() if (filled := dict(filter(None, cells)))}
        hidden = {int(number) for number, row in self.row_dimensions.items() if row.get("hidden") in ("1", "true")}
        merged = [each.bounds for each in self.merged_cells.mergeCell] if self.merged_cells else []
        return Sheet(title, is_visible, dict(sorted(rows.items())), hidden, merged, self._is_formatted)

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
        if isinstance(value, bool):
            return str(value).upper()
        if isinstance(value, str):
            return shown_text(ESCAPED_LINE_BREAK.sub("\n", value), code)
        number = value if isinstance(value, int | float) else to_excel(value, self.epoch)
        self._is_formatted |= not PLAIN_FORMAT.fullmatch(code)
        try:
            return shown_number(number, code, from_1904=self.epoch == CALENDAR_MAC_1904)
        except Unclear as reason:
            is_date = (code == SYSTEM_DATE or is_date_format(code)) and 0 <= number <= LAST_DAY
            plain = str(from_excel(number, self.epoch) if is_date else number).removesuffix(" 00:00:00")
            return Fault(f"the cell {{}} {reason}", plain)
