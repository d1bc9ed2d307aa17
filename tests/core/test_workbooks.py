"""A workbook's cells are read as they are shown, and none of its rows is lost."""

import datetime
import zipfile

import openpyxl
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from tests.core.test_sources import opened
from tunebook import BadRow, InputError
from tunebook.core.files import file_digest
from tunebook.data import open_rows
from tunebook.data.formats.number_formats import Unclear, shown_number

DAY = datetime.datetime(2024, 3, 7)  # 45358


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def read(book, tmp_path, *replaced):
    """With a piece of its XML `replaced` by another. A bad row comes as its message."""
    book.save(path := tmp_path / "a.xlsx")
    if replaced:
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name).decode() for name in archive.namelist()}
        assert any(replaced[0] in part for part in parts.values())
        with zipfile.ZipFile(path, "w") as archive:
            for name, part in parts.items():
                archive.writestr(name, part.replace(*replaced))
    rows, found = open_rows(path, ["image", "text"]), []
    for index in range(len(rows)):
        try:
            found.append(rows[index])
        except BadRow as error:
            found.append(str(error))
    return found


# The npm packages numfmt and ssf give these too.
@pytest.mark.parametrize(
    ("code", "value", "shown"),
    [
        ('"$"#,##0.00', 1234.5, "$1,234.50"),
        ('"$"#,##0.00', -1234.5, "-$1,234.50"),
        ("000-00-0000", 1234567, "001-23-4567"),
        ("0", 2.5, "3"),
        ("0.0%", 0.125, "12.5%"),
        ("#.##", 0.5, ".5"),
        ("#,##0.00_);[Red](#,##0.00)", -1234.5, "(1,234.50)"),
        ('+0;-0;"zero"', 0, "zero"),
        ('0.0,,"M"', 1234567, "1.2M"),
        ("0.00E+00", 0.00001234, "1.23E-05"),
        ("##0.0E+0", 45358, "45.4E+3"),
        ("# ?/?", 2.5, "2 1/2"),
        ("[<=9999999]###-####;(###) ###-####", 5551234567, "(555) 123-4567"),
        ("[$¥-804]#,##0.00", 1234.5, "¥1,234.50"),
        ('General" kg"', 12.345, "12.345 kg"),
        ("dd/mm/yyyy", 45358, "07/03/2024"),
        ("yyyy-mm-dd h:mm:ss", 45358.5432, "2024-03-07 13:02:12"),
        ("h:mm AM/PM", 0.5, "12:00 PM"),
        ("mm:ss.0", 45358.5432, "02:12.5"),
        ("[h]:mm:ss", 2.5, "60:00:00"),
        ("[$-409]dddd, mmmm d, yyyy", 45358, "Thursday, March 7, 2024"),
        ('yyyy"年"m"月"d"日"', 45358, "2024年3月7日"),
    ],
)
def test_number_formats(code, value, shown):
    assert shown_number(value, code) == shown


@pytest.mark.parametrize(
    "code", ["[$-F800]dddd", "d-mmm-yy", "[$-407]d. mmmm", "[$€-407] #,##0.00", "[$-411]ge.m.d", "[DBNum1]0", ";;;"]
)
def test_a_look_that_cannot_be_told(code):
    with pytest.raises(Unclear):
        shown_number(45358, code)


@pytest.mark.parametrize("epoch", [None, CALENDAR_MAC_1904])
def test_cells_as_they_are_shown(tmp_path, epoch):
    cells = [
        (DAY, "dd/mm/yyyy", "07/03/2024"),
        (True, "General", "TRUE"),
        (0.00001, "General", "0.00001"),
        (123456789012, "General", "123456789012"),
        ("7", '"No. "@', "No. 7"),
        ("a_x000D_\nb", "General", "a\nb"),
        (-5, openpyxl.styles.numbers.BUILTIN_FORMATS[44], "$(5.00)"),
    ]
    book = workbook(["text"], *([value] for value, *_ in cells))
    book.epoch = epoch or book.epoch
    for number, (_, code, _) in enumerate(cells, start=2):
        book.active[f"A{number}"].number_format = code
    assert read(book, tmp_path) == [{"text": shown} for *_, shown in cells]


@pytest.mark.parametrize("number", [14, 22, 31])
def test_the_readers_own_date_is_a_bad_row_where_it_is_used(tmp_path, number):
    book = workbook(["text", "scanned"], [DAY, None], ["a", DAY])
    book.active["A2"].number_format = book.active["B3"].number_format = "mm-dd-yy"
    bad, good = read(book, tmp_path, 'numFmtId="14"', f'numFmtId="{number}"')
    assert "the cell A2 has a format that shows differently" in bad and good == {"text": "a", "scanned": "2024-03-07"}


def test_cells_without_a_true_value(tmp_path):
    book = workbook(["image", "text"], ["a", "#N/A"], ["b", 1.2345678901234567e18], ["c", "hidden"])
    book.active.row_dimensions[4].hidden = True
    error, long, hidden = read(book, tmp_path)
    assert "B2 holds the error #N/A" in error and "more than 15 digits" in long and "is hidden" in hidden


@pytest.mark.parametrize(
    ("stored", "text"),
    [("><f>1</f><v>2</v>", "2"), (' t="str"><f>1</f><v></v>', ""), ("><f>1</f><v>0</v>", None), ("><f>1</f>", None)],
)
def test_a_formula_needs_its_result(tmp_path, stored, text):
    """XlsxWriter stores 0, and asks for the workbook to be calculated, as openpyxl does."""
    (row,) = read(workbook(["image", "text"], ["a", 77]), tmp_path, ' t="n"><v>77</v>', stored)
    assert "the formula in B2 has no value" in row if text is None else row["text"] == text


def test_a_merged_cell_is_on_each_of_its_rows(tmp_path):
    book = workbook(["Title"], ["image", "text"], [], ["a", "PAID"], ["b"], ["tall", "VOID"], [], ["c"])
    for cells in ("A1:B1", "A2:A3", "B2:B3", "B4:C5", "A6:A7", "B6:B7"):
        book.active.merge_cells(cells)
    found = [tuple(row.values()) for row in read(book, tmp_path)]
    assert found == [("a", "PAID"), ("b", "PAID"), ("tall", "VOID"), ("c", "")]
    assert open_rows(tmp_path / "a.xlsx", ["text"]).fingerprint != file_digest(tmp_path / "a.xlsx")


def test_a_plain_workbook_keeps_its_fingerprint(tmp_path):
    workbook(["text"], [1.5]).save(path := tmp_path / "a.xlsx")
    assert open_rows(path, ["text"]).fingerprint == file_digest(path)


@pytest.mark.parametrize(
    ("rows", "state", "stops"),
    [
        ([["b.png", "two"]], "visible", True),
        ([["photo", "words"], ["b.png", "two"]], "visible", True),
        ([["text"], ["two"]], "hidden", True),
        ([["text", "note"]], "veryHidden", False),
        ([["Notes"], ["Typed in March."]], "visible", False),
        ([], "visible", False),
    ],
)
def test_no_sheet_of_rows_goes_unread(tmp_path, rows, state, stops):
    book = workbook(["text", "note"], ["one"])
    (other := book.create_sheet("more")).sheet_state = state
    for row in rows:
        other.append(row)
    book.save(path := tmp_path / "a.xlsx")
    if stops:
        with pytest.raises(InputError, match=f"would not be read: 'more'.*as in '{path}:Sheet'"):
            opened(path)
    assert opened(f"{path}:Sheet" if stops else path) == (["one"], None)


def test_sheets_by_name(tmp_path):
    book = workbook(["text"], ["one"])
    for title in ("b", "c"):
        book.create_sheet(title).append(["text"])
        book[title].append([title])
    book["c"].sheet_state = "hidden"
    book.save(path := tmp_path / "a.xlsx")
    assert opened(f"{path}:Sheet:c", "--eval-data-path", f"{path}:b") == (["one", "c"], ["b"])
    with pytest.raises(InputError, match="has no sheet 'd', but 'Sheet', 'b', 'c'"):
        opened(f"{path}:d")


def test_a_damaged_sheet_is_named(tmp_path):
    with pytest.raises(InputError, match="is damaged"):
        read(workbook(["text"], ["a"]), tmp_path, "</sheetData>", "")
