"""Parquet files and saved Hugging Face datasets, read through a memory map that all ranks of a node share."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from tunebook.cache import cache_folder, cached_folder
from tunebook.core.errors import InputError
from tunebook.core.files import digest, file_digest
from tunebook.data.formats.limits import MIB, TABLE
from tunebook.data.watch import Watch

ROWS_PER_BATCH = 64  # a row may embed images
BATCH_BYTES = 64 * MIB  # of a small file
BYTES_PER_VALUE = 8  # A run of equal values takes next to no room in the file.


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


class Table:
    """The rows of some files. A map cannot reach into Parquet's compression, so that is unpacked once, to the cache."""

    def __init__(self, files: list[Path]) -> None:
        try:
            import pyarrow
        except ImportError:
            raise InputError(f"reading {files[0]} needs pyarrow: pip install pyarrow") from None
        digests, self._batches = [], []
        for file in files:
            try:
                watch, stream = Watch(file), file
                digests.append(file_digest(file))
                if file.suffix.lower() == ".parquet":
                    stream = cached_folder("tables", digests[-1], partial(_unpack, file)) / "rows.arrow"
                reader = pyarrow.ipc.open_stream(pyarrow.memory_map(str(stream)))
                class_names = _class_names(reader.schema)
                check = partial(watch.require_content, digests[-1]) if stream == file else None
                batches = _within_limit(file, reader) if stream == file else reader
                self._batches += [(batch, class_names, check) for batch in batches]
            except (pyarrow.ArrowException, FileNotFoundError) as error:
                raise InputError(f"{file}: cannot be read ({error})") from None
            except OSError as error:
                place = f"{cache_folder()}, which TUNEBOOK_CACHE sets"
                raise InputError(f"{file}: cannot be read, or cannot be unpacked into {place} ({error})") from None
        self.fingerprint = digest(digests)
        self._starts = [0, *accumulate(len(batch) for batch, *_ in self._batches)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        number = bisect_right(self._starts, index) - 1
        batch, class_names, check = self._batches[number]
        if check:
            check()
        row: dict[str, Any] = batch.slice(index - self._starts[number], 1).to_pylist()[0]
        for column, names in class_names.items():
            row[column] = names[row[column]] if row[column] in range(len(names)) else None
        return dict(_without_nulls(row))


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the fields of all the others, as nulls. A tool call would learn them as arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _unpack(file: Path, folder: Path) -> None:
    import pyarrow.parquet

    parquet = pyarrow.parquet.ParquetFile(file)
    groups = [*map(parquet.metadata.row_group, range(parquet.num_row_groups))]
    columns = [[*map(group.column, range(group.num_columns))] for group in groups]
    sizes = [sum(column.total_uncompressed_size for column in own) for own in columns]
    TABLE.require(file, max(sum(sizes), BYTES_PER_VALUE * sum(column.num_values for own in columns for column in own)))
    # A value is stored once for all rows that share it, so each row may be as large as its whole group.
    batch_bytes = max(BATCH_BYTES, TABLE.ratio * file.stat().st_size)
    rows_per_batch = min(ROWS_PER_BATCH, batch_bytes // max([1, *sizes])) or 1
    with pyarrow.ipc.new_stream(folder / "rows.arrow", parquet.schema_arrow) as stream:
        for batch in _within_limit(file, parquet.iter_batches(rows_per_batch)):
            stream.write(batch)


def _within_limit(file: Path, batches: Iterable[Any]) -> Iterator[Any]:
    size = 0
    for batch in batches:
        TABLE.require(file, size := size + batch.get_total_buffer_size())
        yield batch


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Hugging Face stores class labels as numbers, and their names in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {column: kind["names"] for column, kind in features.items() if isinstance(kind, dict) and "names" in kind}
