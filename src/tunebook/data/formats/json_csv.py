"""Streams the rows of JSON and CSV files. Each reader yields a row's number and its value."""

import csv
import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from tunebook.core.errors import BadRow, InputError, log
from tunebook.data.formats.text import open_bytes, stream_text

MAX_ROW_BYTES = 256 * 2**20
CHUNK_CHARACTERS = 2**20
DELIMITERS = ",;\t|"
LINES_SEARCHED_FOR_HEADER = 20
MOST_LEVELS = 100  # Python's own readers, writers and templates give up at a few hundred.
TOO_DEEP = f"its JSON is nested more than {MOST_LEVELS} levels deep"

NumberedRows = Iterator[tuple[int, Any]]


class WrittenNumber(float):
    """Keeps its spelling, since as a text 12.50 is not 12.5."""

    def __init__(self, text: str) -> None:
        self.text = text


DECODER = json.JSONDecoder(parse_float=WrittenNumber)


@lru_cache(maxsize=1024)
def column_name(name: str) -> str:
    """`Image Path` and `image-path` both become `image_path`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def lower_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Keys as column names, and without the fields that are null, or NaN as pandas writes for that."""
    return {
        column_name(key): value
        for key, value in fields.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MOST_LEVELS):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return False
    return True


def json_values(path: Path, encoding: str | None = None, *, file: Any = None, as_text: bool = False) -> NumberedRows:
    """The items of a JSON array, or a sequence of JSON values, without holding the file in memory."""
    gap, chunks = re.compile(r"[\s,]*"), stream_text(path, CHUNK_CHARACTERS, file, encoding)
    text = next(chunks, "").lstrip()
    in_array = text.startswith("[")
    position, number = int(in_array), 1
    while True:
        position = gap.match(text, position).end()  # type: ignore[union-attr]
        if in_array and text.startswith("]", position):
            if (text[position + 1 :] + next(chunks, "")).strip():
                raise InputError(f"{path}: there is more text after the array's closing ]")
            return
        try:
            start, (value, position) = position, DECODER.raw_decode(text, position)
        except RecursionError:
            raise InputError(f"{path}, row {number}: {TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            text, position = text[position:], 0
            as_much_again = itertools.islice(chunks, 1 + len(text) // CHUNK_CHARACTERS)
            more = "".join(as_much_again) if len(text) <= MAX_ROW_BYTES else ""
            if not (more or text or in_array):
                return
            if not more:
                cause = error.msg if text else "the file ends before the array's closing ]"
                raise InputError(f"{path}, row {number}: not valid JSON ({cause})") from None
            text += more
            continue
        if text.count("[", start, position) + text.count("{", start, position) > MOST_LEVELS and is_too_deep(value):
            raise InputError(f"{path}, row {number}: {TOO_DEEP}")
        yield number, text[start:position] if as_text else value
        number += 1


def csv_rows(
    path: Path, known_columns: Collection[str], encoding: str | None = None, content: Path | None = None
) -> NumberedRows:
    """The header is the early line that names the most of `known_columns`; lines above it are a title."""
    csv.field_size_limit(MAX_ROW_BYTES)

    def lines(start: int = 0) -> Iterator[str]:
        return itertools.islice(stream_text(path, file=open_bytes(content or path), encoding=encoding), start, None)

    top = enumerate(itertools.islice(lines(), LINES_SEARCHED_FOR_HEADER))
    candidates: list[tuple[int, str, list[str]]] = [
        (index, each, next(_reader([line], each), [])) for index, line in top for each in DELIMITERS
    ]
    if not (found := find_header(path, candidates, known_columns)):
        raise InputError(
            f"{path}: found no header line. It should name columns such as {', '.join(known_columns)}; "
            "--columns THEIRS=OURS renames one"
        )
    header_index, delimiter, header = found
    is_literal = delimiter == "\t" and _has_literal_quotes(lines(header_index + 1), len(header))
    if is_literal:
        log.info("%s: its quotes are taken as part of the text", path)
    reader = _reader(
        lines(header_index + 1), delimiter, strict=True, quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL
    )
    while True:
        number = header_index + reader.line_num + 2
        try:
            cells = next(reader, None)
        except csv.Error as error:
            advice = 'A value with a quote in it must be "quoted", with its own quotes doubled'
            raise InputError(f"{path}, line {number}: {error}. {advice}") from None
        if cells is None:
            return
        if (row := named_cells(header, cells)) is not None:
            yield number, row


def _reader(lines: Iterable[str], delimiter: str, **options: Any) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", **options)


def _has_literal_quotes(lines: Iterable[str], columns: int) -> bool:
    """Most programs write tabs without quoting. Then each line is a whole row, and a quote may stay open."""
    found = False
    for line in filter(str.strip, lines):
        cells = line.rstrip("\n").split("\t")
        if len(cells) != columns:
            return False
        found = found or any(cell.startswith('"') and not re.fullmatch(r'"([^"]|"")*"', cell) for cell in cells)
    return found


def named_cells(header: list[str], cells: list[str]) -> dict[str, str] | BadRow | None:
    """None for an empty row."""
    named = len(list(itertools.dropwhile(lambda name: not name, reversed(header))))
    if not any(cell.strip() for cell in cells):
        return None
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        return BadRow(f"it has {len(cells)} values, but the header names {named}")
    return {
        name or f"column_{number}": cell
        for number, (name, cell) in enumerate(zip(header[:named], cells, strict=False), start=1)
    }


def find_header(
    path: Path, candidates: Iterable[tuple[int, str, list[str]]], known_columns: Collection[str]
) -> tuple[int, str, list[str]] | None:
    """Of lines that are each given with their index and delimiter, the first with the most known names."""
    # ModelScope writes a column's type after its name, as in `image:FILE`.
    named = [
        (index, each, [re.sub(r":(file|value|label)$", "", column_name(cell)) for cell in cells])
        for index, each, cells in candidates
    ]
    best = max(named, key=lambda item: (len(set(item[2]) & set(known_columns)), -item[0]), default=None)
    if not best or not set(best[2]) & set(known_columns):
        return None
    if repeated := [name for name in best[2] if name and best[2].count(name) > 1 and name in known_columns]:
        raise InputError(f"{path}, line {best[0] + 1}: the column {repeated[0]} appears twice")
    return best
