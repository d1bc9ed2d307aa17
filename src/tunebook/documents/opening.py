"""Tells which form a file or a folder of documents has, and opens it."""

from collections.abc import Sequence
from pathlib import Path

from tunebook.core.errors import InputError, first_few, log
from tunebook.data.formats.arrow import arrow_files
from tunebook.data.media import is_image, is_stray
from tunebook.data.rows import Rows
from tunebook.data.splits import Part, split_of
from tunebook.documents.folders import COMPANIONS, Folder
from tunebook.documents.formats import olmocr, paddle
from tunebook.documents.layout import ReadingOptions
from tunebook.documents.pairing import Listings, absolute

PROGRESS_LIST = "fileState.txt"  # PPOCRLabel's, which looks like a list of texts


class Documents:
    """Its `open` and `find_parts` are for a `Reader`."""

    def __init__(self, reading: ReadingOptions) -> None:
        self._reading, self._listings = reading, Listings()

    def rows_of(self, paths: Sequence[Path]) -> Rows:
        """Of these files and of all under these folders, each once."""
        if absent := [str(path) for path in paths if not path.exists()]:
            raise InputError(f"{first_few(absent)}: no such file or folder")
        given = {absolute(path): path for path in paths}
        outermost = [path for whole, path in given.items() if given.keys().isdisjoint(whole.parents)]
        return Folder(outermost, self._reading, self._listings).rows()

    def open(self, path: Path) -> Rows | None:
        if path.is_dir() and (path / "data.mdb").is_file():
            raise InputError(
                f"{path} is an LMDB database, which is not read here. Export its images and a list of texts"
            )
        if not arrow_files(path) if path.is_dir() else is_image(path) or path.suffix.lower() == ".xml":
            return Folder([path], self._reading, self._listings).rows()
        if olmocr.has_tests(path):
            return olmocr.open_tests(path, self._reading.encoding)
        if paddle.is_list(cells := paddle.first_cells(path, self._reading.encoding)):
            return paddle.open_list(path, self._reading)
        paddle.refuse_other_lists(path, cells)
        return None

    def find_parts(self, path: Path) -> list[Part] | None:
        """A folder of images is one part, whose rows name their splits. `tunebook.data` finds a folder's tables."""
        if any(path.glob("*.parquet")):
            return None
        folder = Folder([path], self._reading, self._listings)
        if folder.has_plain_texts or (folder.has_images and not self._reading.needs_text):
            return [Part(path)]
        files = [file for file in sorted(path.iterdir()) if file.is_file() and not (is_stray(file) or is_image(file))]
        if lists := _lists(files, self._reading.encoding):
            return lists
        has_split_tables = any(
            split_of(file.name) == "train" and file.suffix.lower() not in COMPANIONS for file in files
        )
        return [Part(path)] if not has_split_tables and folder.has_companions else None


def _lists(files: list[Path], encoding: str | None) -> list[Part]:
    cells = {file: paddle.first_cells(file, encoding) for file in files if file.name != PROGRESS_LIST}
    parts = [Part(file, split_of(file.name)) for file in cells if len(cells[file]) > 1 and paddle.is_list(cells[file])]
    # A list of everything, from which the others were drawn, would bring the test rows into training.
    if any(part.split == "train" for part in parts) and (whole := [part.path for part in parts if not part.split]):
        in_splits = {name for part in parts if part.split for name in paddle.image_names(part.path, encoding)}
        if others := [str(path) for path in whole if not paddle.image_names(path, encoding) <= in_splits]:
            raise InputError(
                f"{first_few(others)}: no split is named, and some of its images are in none of the lists beside it. "
                "Name the lists to read with --data-path and --eval-data-path"
            )
        log.info("the lists of the splits hold all the images of these: %s", first_few([*map(str, whole)]))
        return [part for part in parts if part.split]
    return parts
