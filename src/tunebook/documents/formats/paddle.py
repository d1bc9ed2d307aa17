"""PaddleOCR's lists. A line is an image's path, a tab, and its text or, for detection, its boxes as JSON."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunebook.core.errors import BadRow, InputError
from tunebook.core.files import digest
from tunebook.data.formats.text import open_text, read_text
from tunebook.data.media import is_image
from tunebook.data.rows import Row, Rows, as_text
from tunebook.documents.layout import Layout, Line, ReadingOptions, layout_rows, outline_of

LIST_SUFFIXES = (".txt", ".tsv", ".tab", ".lst", ".list")
# PaddleOCR's marks for an illegible box, and PPOCRLabel's for one that nobody has read yet.
NO_TEXT = ("###", "*", "TEMPORARY", "待识别")
BOX_FIELDS = {"transcription", "points", "difficult"}
UNORDERED = "have boxes without a reading order, which are read as they are listed"


def first_cells(path: Path, encoding: str | None) -> list[str]:
    """Of a file that may be a list. The real reading reports wrong bytes."""
    if path.suffix.lower() not in LIST_SUFFIXES or not path.is_file():
        return []
    with open_text(path, encoding) as text, suppress(UnicodeError):
        return text.read(4096).lstrip().partition("\n")[0].split("\t")
    return []


def is_list(cells: list[str]) -> bool:
    """By a file's `first_cells`. A list has no header, so it starts with an image."""
    return bool(cells) and is_image(Path(cells[0].rstrip(' "]')))


def refuse_other_lists(path: Path, cells: list[str]) -> None:
    if cells and is_image(Path(re.split(r"[ ,;|]", cells[0])[0])):
        raise InputError(
            f"{path} lists images and texts without a tab between them. Put one there, as PaddleOCR does, "
            "or make it a CSV file with the header image,text"
        )


def open_list(path: Path, reading: ReadingOptions) -> Rows:
    text = read_text(path, encoding=reading.encoding)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    values = ((number, row) for number, line in lines for row in _rows(line, reading.as_lines, reading.needs_text))
    rows = Rows.from_values(path, values, digest(text, reading.as_lines), "line")
    rows.form, rows.encoding = "a PaddleOCR list", reading.encoding
    rows.folder = reading.data_dir or _start_of_paths(path.parent, lines[0][1].partition("\t")[0])
    return rows


def image_names(path: Path, encoding: str | None) -> set[str]:
    """Without their folders, since PaddleOCR's script for splitting a list copies the images."""
    cells = (line.partition("\t")[0].strip(' "]') for line in read_text(path, encoding=encoding).split("\n"))
    return {re.split(r"[/\\]", cell)[-1] for cell in cells if cell}


def _start_of_paths(folder: Path, first: str) -> Path:
    """PPOCRLabel's paths, and those in PaddleOCR's manual, begin with the folder that the list itself is in."""
    parts, own = Path(first.strip(' ["').replace("\\", "/")).parts, folder.resolve()
    for depth in range(1, min(len(parts), len(own.parts))):
        if parts[:depth] == own.parts[-depth:] and not (folder / parts[0]).exists():
            return own.parents[depth - 1]
    return folder


def _rows(line: str, as_lines: bool, needs_text: bool) -> list[Row] | list[BadRow]:
    name, *cells = _cells(line)
    name = name.strip()
    try:
        if any(cell.strip() for cell in cells[1:]):
            raise BadRow(f"it has {len(cells) + 1} values, where a list has an image, a tab and a text")
        if not cells:
            if needs_text:
                raise BadRow("it has no tab between the image and its text")
            return [{"image": name}]
        if re.match(r'\s*\[\s*(\{\s*["\']|\]\s*$)', cells[0]):
            boxes = json.loads(cells[0])
            layout = Layout("PaddleOCR", name, [*map(_line, boxes)], order_note=UNORDERED if len(boxes) > 1 else None)
            unused = {f"boxes.{key}": True for box in boxes for key in box.keys() - BOX_FIELDS}
            return [row | unused for row in layout_rows(layout, name, as_lines=as_lines, needs_text=needs_text)]
        if name.startswith('["'):  # Copies of one image, augmented beforehand.
            return [{"image": each, "text": cells[0], "document": name} for each in json.loads(name)]
        return [{"image": name, "text": cells[0]}]
    except BadRow as error:
        return [error]
    except (json.JSONDecodeError, RecursionError) as error:
        return [BadRow(f"not valid JSON ({error})")]


def _cells(line: str) -> list[str]:
    """Quotes belong to the text, unless a spreadsheet has put them around the path or the boxes."""
    cells = line.split("\t")
    if line.startswith('"') or '\t"[{""' in line:
        return [cell[1:-1].replace('""', '"') if re.fullmatch('".*"', cell) else cell for cell in cells]
    return cells


def _line(box: Any) -> Line:
    try:
        outline = outline_of(number for point in box.get("points", ()) for number in point)
        text = as_text(box["transcription"], "a box's transcription").strip()
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BadRow("each box needs a transcription, and points as [[x, y], ...]") from None
    return Line("" if text in NO_TEXT else text, outline, is_doubtful=box.get("difficult") is True)
