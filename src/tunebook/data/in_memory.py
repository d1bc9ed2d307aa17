"""What a Python caller holds in memory: tables of rows, and images. Other libraries' types go by what they offer."""

import base64
import dataclasses
import datetime
import decimal
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from tunebook.cache import cache_folder, cached_folder
from tunebook.core.errors import BadRow, InputError
from tunebook.data.finding import find_media
from tunebook.data.media import files_under, is_image

TABLES, TABLE_FILE = "tables", "rows.jsonl"  # in the cache
IMAGE_COLUMNS = ("image", "img", "image_path", "path", "file", "file_name", "filename")
LEAST_SIDE = 8  # A narrower array of two dimensions is a list of boxes or the like.


def is_table(value: Any) -> bool:
    """As opposed to a path, or several paths or tables."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping) and not _has_splits(value[0])
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike | set)


def table_rows(table: Any) -> Iterator[Any]:
    """Of a pandas or polars DataFrame, an Arrow table, a `datasets.Dataset` or a dict of those, or of any iterable."""
    if _has_splits(table):
        return (row | {"split": str(name)} for name, split in table.items() for row in table_rows(split))
    if isinstance(table, Mapping):
        raise InputError("a dict is no table here. Give a list of dicts, one for each row")
    if hasattr(table, "convert_dtypes") and hasattr(table, "columns"):
        return _pandas_rows(table)
    if hasattr(table, "features") and hasattr(table, "cast_column"):
        return _dataset_rows(table)
    listing = getattr(table, "to_dicts", None) or getattr(table, "to_pylist", None)
    return iter(listing() if listing else table)


def _has_splits(table: Any) -> bool:
    return (
        isinstance(table, Mapping)
        and bool(table)
        and all(hasattr(each, "columns") or hasattr(each, "features") for each in table.values())
    )


def _pandas_rows(frame: Any) -> Iterator[dict[str, Any]]:
    if frame.columns.has_duplicates:
        raise InputError(f"the table has several columns named {frame.columns[frame.columns.duplicated()][0]}")
    frame = frame.reset_index() if frame.index.name and frame.index.name not in frame.columns else frame
    # One missing value has made floats of a column of whole numbers, and the class 3 would be "3.0".
    gapped = [name for name in frame.columns if frame[name].dtype.kind == "f" and frame[name].hasnans]
    frame = frame.astype({name: frame[name].convert_dtypes().dtype for name in gapped})
    for values, absent in zip(frame.itertuples(index=False), frame.isna().to_numpy(), strict=True):
        yield {name: value for name, value, gap in zip(frame.columns, values, absent, strict=True) if not gap}


def _dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """Classes go by their names, and images keep their own bytes unless the data set transforms them."""
    names, has_format = {}, bool(getattr(dataset, "format", {}).get("type"))
    for column, feature in (dataset.features or {}).items():
        if classes := getattr(getattr(feature, "feature", feature), "names", None):
            names[column] = classes
        elif getattr(feature, "decode", False) and not has_format:
            dataset = dataset.cast_column(column, dataclasses.replace(feature, decode=False))

    def named(value: Any, classes: list[str]) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list):
            return [named(each, classes) for each in value]
        return (classes[value] if value >= 0 else None) if isinstance(value, int) else value

    return (row | {key: named(row[key], names[key]) for key in names.keys() & row.keys()} for row in dataset)


def plain(value: Any) -> Any:
    """As JSON holds it, with images as data URIs."""
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(plain, sorted(value) if isinstance(value, set | frozenset) else value)]
    if isinstance(value, Image.Image | bytes | bytearray) or hasattr(value, "read") or _is_pixels(value):
        return "data:;base64," + base64.b64encode(find_media(value, Path())).decode()  # type: ignore[arg-type]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, os.PathLike):
        return str(Path(value).absolute())
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    if not (value is None or isinstance(value, str | int | float)):
        raise BadRow(f"it holds a {type(value).__name__}, which is neither text, a number nor an image")
    return None if value != value else value


def _is_pixels(value: Any) -> bool:
    shape = getattr(value, "shape", ())
    return len(shape) == 3 or (len(shape) == 2 and min(shape) >= LEAST_SIDE)


def table_file(table: Any, name: str) -> Path:
    """The rows as JSON Lines in the cache. The same rows give the same path, so a run on them resumes."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder(), prefix=".") as folder:
        content, path = hashlib.sha256(), Path(folder, TABLE_FILE)
        with path.open("wb") as file:
            for number, row in enumerate(table_rows(table), start=1):
                try:
                    if not isinstance(row, Mapping):
                        raise BadRow(f"expected a dict, not {row!r:.60}")
                    line = json.dumps(plain(row)).encode() + b"\n"
                except BadRow as error:
                    raise InputError(f"{name}, row {number}: {error}") from None
                content.update(line)
                file.write(line)
        if not path.stat().st_size:
            raise InputError(f"{name} has no rows")

        def keep(kept: Path) -> None:
            shutil.move(path, kept)

        return cached_folder(TABLES, content.hexdigest()[:16], keep) / TABLE_FILE


def is_table_file(path: Path) -> bool:
    """Its relative paths start in the working folder, as the caller's do."""
    return path.name == TABLE_FILE and path.parent.parent.name == TABLES and path.is_relative_to(cache_folder())


def images_given(
    given: Any, is_wanted: Callable[[Path], bool] = is_image
) -> tuple[Iterator[tuple[Any, Path | None]], bool]:
    """For a `predict`: each image with its file if it lay in a folder, and whether just one was given."""
    if isinstance(given, str | os.PathLike) and _is_folder(given):
        if not (files := [file for file in files_under(Path(given).expanduser()) if is_wanted(file)]):
            raise InputError(f"there are no images in {given}")
        return ((file, file) for file in files), False
    is_array = hasattr(given, "shape") and not (hasattr(given, "columns") or hasattr(given, "features"))
    if is_array and len(given.shape) in (2, 3):
        return iter([(given, None)]), True
    is_row = isinstance(given, Mapping) and not _has_splits(given)
    if (
        is_row
        or isinstance(given, str | bytes | bytearray)
        or hasattr(given, "read")
        or not isinstance(given, Iterable)
    ):
        return iter([(_image_in(given), None)]), True
    return ((_image_in(each), None) for each in table_rows(given)), False


def _is_folder(name: str | os.PathLike[str]) -> bool:
    return bool(os.fspath(name)) and os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112


def _image_in(value: Any) -> Any:
    """Of a row."""
    if not isinstance(value, Mapping) or "bytes" in value or ("page" in value and "path" in value):
        return value
    if (name := next((name for name in IMAGE_COLUMNS if name in value), None)) is None:
        raise InputError(f"a row has no `image`; its fields are {', '.join(map(str, value))}")
    return {"path": value[name], "page": value["page"]} if "page" in value else value[name]
