"""Streams the rows of JSON, CSV and Arrow files. Each reader yields a row's number and its value."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from tunebook.core.data.text_files import open_text
from tunebook.core.errors import BadRow, InputError

MAX_ROW_BYTES = 256 * 2**20
CHUNK_CHARACTERS = 2**20
DELIMITERS = ",;\t|"
LINES_SEARCHED_FOR_HEADER = 20

NumberedRows = Iterator[tuple[int, Any]]


@lru_cache(maxsize=1024)
def column_name(name: str) -> str:
    """`Image Path` and `image-path` both become `image_path`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def lower_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Keys as column names, and without the fields that are null."""
    return {column_name(key): value for key, value in fields.items() if value is not None}


def json_values(path: Path) -> NumberedRows:
    """The items of a JSON array, or a sequence of JSON values, without holding the file in memory."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    with open_text(path) as file:
        text = file.read(CHUNK_CHARACTERS).lstrip()
        in_array = text.startswith("[")
        position, number = int(in_array), 1
        while True:
            position = gap.match(text, position).end()  # type: ignore[union-attr]
            if in_array and text.startswith("]", position):
                if (text[position + 1 :] + file.read(CHUNK_CHARACTERS)).strip():
                    raise InputError(f"{path}: there is more text after the array's closing ]")
                return
            try:
                value, position = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                text, position = text[position:], 0
                more = file.read(max(CHUNK_CHARACTERS, len(text))) if len(text) <= MAX_ROW_BYTES else ""
                if not (more or text or in_array):
                    return
                if not more:
                    cause = error.msg if text else "the file ends before the array's closing ]"
                    raise InputError(f"{path}, row {number}: not valid JSON ({cause})") from None
                text += more
                continue
            yield number, value
            number += 1


def csv_rows(path: Path, known_columns: Collection[str]) -> NumberedRows:
    """The header is the first line that names one of `known_columns`; lines above it are a title."""
    csv.field_size_limit(MAX_ROW_BYTES)
    with open_text(path) as file:
        header_index, delimiter, header = _find_header(path, file, known_columns)
        file.seek(0)
        lines = itertools.islice(file, header_index + 1, None)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
        while True:
            number = header_index + reader.line_num + 2
            try:
                cells = next(reader, None)
            except csv.Error as error:
                advice = 'A value with a quote in it must be "quoted", with its own quotes doubled'
                raise InputError(f"{path}, line {number}: {error}. {advice}") from None
            if cells is None:
                return
            if not any(cell.strip() for cell in cells):
                continue
            named = len(list(itertools.dropwhile(lambda name: not name, reversed(header))))
            if len(cells) < named or any(cell.strip() for cell in cells[named:]):
                yield number, BadRow(f"it has {len(cells)} values, but the header names {named}")
            else:
                yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _find_header(path: Path, lines: Iterator[str], known_columns: Collection[str]) -> tuple[int, str, list[str]]:
    candidates = []
    for index, line in enumerate(itertools.islice(lines, LINES_SEARCHED_FOR_HEADER)):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"), [])
            names = [column_name(cell) for cell in cells]
            candidates.append((len(set(names) & set(known_columns)), -index, delimiter, names))
    known, negative_index, delimiter, names = max(candidates, key=lambda item: item[:2], default=(0, 0, "", []))
    if not known:
        raise InputError(f"{path}: found no header line. It should name columns such as {', '.join(known_columns)}")
    if repeated := [name for name in known_columns if names.count(name) > 1]:
        raise InputError(f"{path}, line {1 - negative_index}: the column {repeated[0]} appears twice")
    return -negative_index, delimiter, names


def arrow_files(path: Path) -> list[Path]:
    """The data files of a Parquet file or folder, or of a saved Hugging Face dataset; none if it is something else."""
    if path.is_file():
        return [path] if path.suffix.lower() in (".parquet", ".arrow") else []
    if (path / "dataset_dict.json").is_file():
        splits = ", ".join(sorted(str(state.parent) for state in path.glob("*/state.json")))
        raise InputError(f"{path} holds several splits; name one of {splits}")
    if (path / "state.json").is_file():
        return [path / entry["filename"] for entry in json.loads((path / "state.json").read_bytes())["_data_files"]]
    return sorted(path.glob("[!.]*.parquet"))


def arrow_rows(files: list[Path]) -> NumberedRows:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"reading {files[0]} needs pyarrow: pip install pyarrow") from None

    numbers = itertools.count(1)
    for file in files:
        try:
            if file.suffix.lower() == ".parquet":
                parquet = pyarrow.parquet.ParquetFile(file)
                schema, batches = parquet.schema_arrow, parquet.iter_batches(batch_size=64)
            else:
                batches = pyarrow.ipc.open_stream(pyarrow.memory_map(str(file)))
                schema = batches.schema
            class_names = _class_names(schema)
            for row in (row for batch in batches for row in batch.to_pylist()):
                for column, names in class_names.items():
                    row[column] = names[row[column]] if row[column] in range(len(names)) else None
                yield next(numbers), row
        except (pyarrow.ArrowException, FileNotFoundError) as error:
            raise InputError(f"{file}: cannot be read ({error})") from None


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Hugging Face stores class labels as numbers, and their names in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {column: kind["names"] for column, kind in features.items() if isinstance(kind, dict) and "names" in kind}
