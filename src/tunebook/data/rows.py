"""A data file as a sequence of rows that stay on disk: memory holds only their offsets."""

import json
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tunebook.cache import cached_for_file
from tunebook.core.errors import BadRow, InputError, first_few, log
from tunebook.core.files import digest, file_digest
from tunebook.data.formats import json_csv
from tunebook.data.formats.arrow import Table, arrow_files
from tunebook.data.formats.compressed import plain_name, unpacked
from tunebook.data.formats.json_text import as_json
from tunebook.data.formats.text import ADVICE, is_default, line_as_text, open_bytes, stream_text
from tunebook.data.formats.workbooks import file_and_sheets, read_workbook
from tunebook.data.media import files_under, is_image
from tunebook.data.watch import Watch

Row = dict[str, Any]

LARGE_FILE_BYTES = 16 * 2**20  # From here on, the cache keeps a file's index.
INDEX_VERSION = 2
UNREAD_FORM = "in a form that is not read here. Convert it to JSON Lines or Parquet"
OTHER_FORMS = {
    ".xls": "an old Excel workbook. Save it as .xlsx or .csv",
    ".xlsb": "a binary Excel workbook. Save it as .xlsx or .csv",
    ".ods": "an OpenDocument sheet. Save it as .xlsx or .csv",
    ".numbers": "a Numbers sheet. Export it as .xlsx or .csv",
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar"), "an archive of files. Unpack it, and name the folder"),
    ".pdf": "a document, not a list of rows. Name it in a row, or give it to `predict` with --images",
    **dict.fromkeys((".docx", ".doc"), "a document, not a list of rows. Convert it to PDF, and name that in a row"),
    **dict.fromkeys((".pkl", ".pickle", ".npy", ".npz", ".h5", ".hdf5", ".db", ".sqlite", ".mdb"), UNREAD_FORM),
    **dict.fromkeys((".tfrecord", ".feather", ".avro", ".xml", ".yaml", ".yml"), UNREAD_FORM),
}
UNREAD_IMAGE_SUFFIXES = (
    *(".dcm", ".dicom", ".svg", ".jxl", ".jp2", ".psd", ".exr", ".tga", ".djvu", ".pbm", ".jpe"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)


class Unlabelled(InputError):
    """A folder has inputs, but nothing to score them against."""


@dataclass(frozen=True)
class Listing:
    """A row for each image under `root`, and how those become the numbered rows of the data."""

    root: Path
    images: list[Row]
    expand: Callable[[list[Row]], Iterable[tuple[int, Any]]]

    @cached_property
    def content(self) -> list[tuple[str, int, Row]]:
        """The same wherever the folder lies, so that a run resumes after a move."""
        paths = ((Path(row["image"]), row) for row in self.images)
        return [(path.name, path.stat().st_size if path.exists() else 0, row | {"image": None}) for path, row in paths]


class Rows:
    """UTF-8 JSON Lines are read in place. Other text is first copied, row by row, to a temporary file."""

    def __init__(self, path: Path, unit: str, fingerprint: str, file: BinaryIO | Table, *, in_place: bool) -> None:
        self.path, self.fingerprint = path, fingerprint
        self.form = "rows"  # for the log
        self.folder: Path | None = None  # where its relative paths start, if not at --data-dir
        self.encoding: str | None = None
        self.unread: list[str] = []  # about files among its images that it has no row for, though it should
        self.listing: Listing | None = None  # of a folder of images, until a run has pinned it
        self._unit, self._file, self._in_place = unit, file, in_place
        self._starts, self._sizes = array("q"), array("q")
        self._numbers = array("q", range(1, len(file) + 1) if isinstance(file, Table) else ())
        self._watch = Watch(Path(file.name)) if in_place and not isinstance(file, Table) else None
        if not isinstance(file, Table):
            weakref.finalize(self, file.close)

    @classmethod
    def from_values(
        cls, path: Path, values: Iterable[tuple[int, Any]], fingerprint: str | None = None, unit: str = "row"
    ) -> "Rows":
        """Rows from any reader. A `BadRow` among them is raised when read. The default fingerprint is the file's."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        rows = cls(path, unit, fingerprint or "", file, in_place=False)
        for number, value in values:
            rows._add(file.tell(), file.write(pickle.dumps(value)), number)
        file.flush()
        if fingerprint is None:
            rows.fingerprint = file_digest(path)
        return rows

    @classmethod
    def from_json_lines(cls, path: Path) -> "Rows":
        file, start = open_bytes(path), 0
        rows = cls(path, "line", file_digest(path), file, in_place=True)
        for number, line in enumerate(iter(lambda: file.readline(json_csv.MAX_ROW_BYTES + 1), b""), start=1):
            if len(line) > json_csv.MAX_ROW_BYTES:
                raise InputError(f"{path}, line {number}: longer than the limit of {json_csv.MAX_ROW_BYTES:,} bytes")
            if line.startswith(b"{") or line_as_text(line, "replace").strip():
                rows._add(start, len(line), number)
            start += len(line)
        return rows

    @classmethod
    def from_cached_index(cls, path: Path, encoding: str | None = None, *, is_lines: bool) -> "Rows":
        """One process reads the file for all that share the cache. Other JSON is kept there as JSON Lines."""

        def lines_in(folder: Path) -> Path:
            return path if is_lines else folder / "rows.jsonl"

        def write(folder: Path) -> None:
            if not is_lines:
                with lines_in(folder).open("w", encoding="utf-8") as copy:
                    texts = json_csv.json_values(path, encoding, as_text=True)
                    copy.writelines(text.replace("\n", " ") + "\n" for _, text in texts)
            found = cls.from_json_lines(lines_in(folder))
            np.save(folder / "index.npy", np.array([found._starts, found._sizes, found._numbers], dtype=np.int64))
            (folder / "fingerprint").write_text(found.fingerprint if is_lines else file_digest(path))

        folder = cached_for_file(f"rows-{INDEX_VERSION}-{encoding}", path, write)
        fingerprint = (folder / "fingerprint").read_text()
        rows = cls(path, "line" if is_lines else "row", fingerprint, open_bytes(lines_in(folder)), in_place=True)
        rows._starts, rows._sizes, rows._numbers = (array("q", row.tobytes()) for row in np.load(folder / "index.npy"))
        return rows

    def _add(self, start: int, size: int, number: int) -> None:
        self._starts.append(start)
        self._sizes.append(size)
        self._numbers.append(number)

    def __len__(self) -> int:
        return len(self._numbers)

    def number(self, index: int) -> int:
        return self._numbers[index]

    def where(self, index: int) -> str:
        return f"{self.path}, {self._unit} {self._numbers[index]}"

    def __getitem__(self, index: int) -> Row:
        """Keys are in lower case with underscores, and null counts as absent."""
        try:
            value = self._read(index)
        except UnicodeError:
            raise BadRow(f"not UTF-8 text. {ADVICE}") from None
        except json.JSONDecodeError as error:
            raise BadRow(f"not valid JSON ({error.msg} at column {error.colno})") from None
        except RecursionError:
            raise BadRow(json_csv.TOO_DEEP) from None
        if isinstance(value, BadRow):
            raise value
        if not isinstance(value, dict):
            raise BadRow(f"expected a JSON object, not {json.dumps(value)[:40]}")
        return json_csv.lower_keys(value)

    def _read(self, index: int) -> Any:
        if isinstance(self._file, Table):
            return self._file[self._numbers[index] - 1]
        # pread leaves the file's position alone, which forked workers share.
        data = os.pread(self._file.fileno(), self._sizes[index], self._starts[index])
        if self._watch:
            self._watch.require_content(self.fingerprint)
        if not self._in_place:
            return pickle.loads(data)
        value = json_csv.DECODER.decode(line_as_text(data))
        if data.count(b"[") + data.count(b"{") > json_csv.MOST_LEVELS and json_csv.is_too_deep(value):
            raise BadRow(json_csv.TOO_DEEP)
        return value


def open_rows(path: Path, csv_columns: Collection[str] = (), *, encoding: str | None = None) -> Rows:
    """Opens JSON, JSON Lines, Parquet or a saved Hugging Face dataset, compressed or not.

    CSV, TSV and workbooks too, given their known columns.
    """
    file, _ = file_and_sheets(path)
    if not file.exists():
        raise InputError(f"{file}: no such file or folder")
    if other := OTHER_FORMS.get(Path(plain_name(path)).suffix.lower()):
        raise InputError(f"{path} is {other}")
    form, rows = _open(path, unpacked(file) if file.is_file() else file, csv_columns, encoding)
    rows.path, rows.form, rows.encoding = path, form, encoding
    return rows


def _open(path: Path, content: Path, columns: Collection[str], encoding: str | None) -> tuple[str, Rows]:
    suffix = content.suffix.lower()
    if files := arrow_files(content):
        table = Table(files)
        form = "Parquet" if files[0].suffix.lower() == ".parquet" else "Arrow"
        return form, Rows(path, "row", table.fingerprint, table, in_place=True)
    if path.is_dir():
        raise Unlabelled(f"{path} is a folder that holds no data file")
    if suffix in (".xlsx", ".xlsm") and columns:
        return "a workbook", Rows.from_values(content, *read_workbook(content, file_and_sheets(path)[1], columns))
    if suffix in (".csv", ".tsv", ".txt", ".tab") and columns and not _starts_like_json(path, content, encoding):
        return "a table", Rows.from_values(content, json_csv.csv_rows(path, columns, encoding, content), unit="line")
    is_lines = is_default(encoding) and _is_json_lines(content)
    form = "JSON Lines" if is_lines else "JSON"
    if content.stat().st_size >= LARGE_FILE_BYTES:
        with suppress(OSError):  # The cache may be full or read-only.
            return form, Rows.from_cached_index(content, encoding, is_lines=is_lines)
    if is_lines:
        return form, Rows.from_json_lines(content)
    return form, Rows.from_values(content, json_csv.json_values(path, encoding, file=open_bytes(content)))


def _starts_like_json(path: Path, content: Path, encoding: str | None) -> bool:
    is_plain = content.suffix.lower() == ".txt"
    return is_plain and next(stream_text(path, 64, open_bytes(content), encoding), "").lstrip().startswith(("{", "["))


def _is_json_lines(path: Path) -> bool:
    """By content, whatever the extension: UTF-8, with a whole object on one of the first two lines."""
    with open_bytes(path) as file:
        start = line_as_text(file.peek(4096)[:4096], "replace").lstrip()
        if not start.startswith("{") or start.startswith("{\0") or ("\r" in start[:-1] and "\n" not in start):
            return False
        lines = iter(lambda: file.readline(json_csv.MAX_ROW_BYTES), b"")
        filled = (text for line in lines if (text := line_as_text(line, "replace").strip()))
        first, second = next(filled, ""), next(filled, "")
    return first.endswith("}") or (second.startswith("{") and second.endswith("}"))


def as_text(value: Any, what: str) -> str:
    if type(value) is str and value.isascii():  # nearly all
        return value
    if isinstance(value, json_csv.WrittenNumber):
        return value.text
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if isinstance(value, Decimal):
        return f"{value:f}"
    if not isinstance(value, str):
        raise BadRow(f"{what} must be text, not {json.dumps(value, default=str)[:40]}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"{what} has half a surrogate pair at character {error.start}") from None
    return value


def as_target(value: Any, what: str) -> str:
    """It may be a JSON object."""
    return as_text(as_json(value) if isinstance(value, dict) else value, what)


def image_rows(
    paths: Sequence[Path],
    root: Path | None = None,
    describe: Callable[[Path], Row] = lambda image: {},
    companions: Collection[str] = (),
    is_wanted: Callable[[Path], bool] = is_image,
    expand: Callable[[list[Row]], Iterable[tuple[int, Any]]] = lambda rows: enumerate(rows, start=1),
) -> Rows:
    """A row for each of these images and for each image under these folders, with what `describe` adds.

    Other files get a warning, unless their suffix is among the `companions`. `expand` numbers the rows, and may make
    several of one.
    """
    if absent := [str(path) for path in paths if not path.exists()]:
        raise InputError(f"{first_few(absent)}: no such file or folder")
    root = root or paths[0]
    files = [file for path in paths for file in (files_under(path) if path.is_dir() else [path])]
    named = set(paths)
    images = [file for file in files if is_wanted(file) or file in named]
    taken = set(images)
    others = [file for file in files if not (file in taken or file.suffix.lower() in companions)]
    unread = [file for file in others if file.suffix.lower() in UNREAD_IMAGE_SUFFIXES]
    if unread:  # A camera's raw file often lies beside its JPEG.
        stems = {image.with_suffix("") for image in images}
        unread = [file for file in unread if file.with_suffix("") not in stems]
    if rest := [str(file) for file in sorted({*others} - {*unread})]:
        log.warning("%d file(s) are not images and are left out: %s", len(rest), first_few(rest))
    if not images:
        raise InputError(f"there are no images in {root}" + " in a form that is read here" * bool(unread))
    listing = Listing(root, [{"image": str(image), **describe(image)} for image in images], expand)
    found = Rows.from_values(root, expand(listing.images), digest(listing.content), "image")
    found.form, found.folder, found.listing = "images", Path(), listing
    found.unread = [f"{file} is an image in a form that is not read here. Convert it to PNG or JPEG" for file in unread]
    return found
