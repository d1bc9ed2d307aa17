"""Tells core which form a file or a folder has, and how a row becomes a page."""

from functools import partial
from pathlib import Path

from tunebook.core import InputError, first_few, log
from tunebook.core.data import Part, Reader, Rows, Selection, arrow_files, is_image, is_stray, open_inputs, split_of

from . import paddle
from .config import Config
from .folders import COMPANIONS, Folder
from .pages import IMAGE_COLUMNS, TEXT_COLUMNS, Page, parse_page
from .pairing import Listings, absolute

PROGRESS_LIST = "fileState.txt"  # PPOCRLabel's, which looks like a list of texts


def page_reader(config: Config, *, needs_text: bool = True, training: bool = False) -> Reader[Page]:
    """For `training` the objective says whether rows are preference pairs. Otherwise they may be."""
    listings, are_pairs = Listings(), config.trains_on_pairs if training else None
    return Reader(
        parse=partial(parse_page, config=config, needs_text=needs_text, is_pair=are_pairs),
        columns=(*IMAGE_COLUMNS, *TEXT_COLUMNS, "prompt"),
        open=partial(_open, config=config, listings=listings, needs_text=needs_text),
        find_parts=partial(_find_parts, config=config, listings=listings, needs_text=needs_text),
        shares=Page.shares,
        purpose=f"texts, pairs: {are_pairs}" if needs_text else "inputs",
    )


def open_unlabelled(config: Config) -> Selection[Page]:
    """The input of `predict`."""
    if bool(config.images) == bool(config.data_path):
        raise InputError("give the images to read with either --images or --data-path")
    if absent := [str(path) for path in config.images if not path.exists()]:
        raise InputError(f"{first_few(absent)}: no such file or folder")
    given = {absolute(path): path for path in config.images}
    paths = [path for whole, path in given.items() if given.keys().isdisjoint(whole.parents)]  # each file once
    rows = Folder(paths, config, Listings(), needs_text=False).rows() if config.images else None
    return open_inputs(config, page_reader(config, needs_text=False), rows)


def _open(path: Path, *, config: Config, listings: Listings, needs_text: bool) -> Rows | None:
    if path.is_dir() and (path / "data.mdb").is_file():
        raise InputError(f"{path} is an LMDB database, which is not read here. Export its images and a list of texts")
    if not arrow_files(path) if path.is_dir() else is_image(path) or path.suffix.lower() == ".xml":
        return Folder([path], config, listings, needs_text=needs_text).rows()
    if paddle.is_list(cells := paddle.first_cells(path, config.encoding)):
        return paddle.open_list(path, config, needs_text=needs_text)
    paddle.refuse_other_lists(path, cells)
    return None


def _find_parts(path: Path, *, config: Config, listings: Listings, needs_text: bool) -> list[Part] | None:
    """A folder of pictures is one part, whose rows name their splits. Core finds a folder's tables."""
    if any(path.glob("*.parquet")):
        return None
    folder = Folder([path], config, listings, needs_text=needs_text)
    if folder.has_plain_texts or (folder.has_pictures and not needs_text):
        return [Part(path)]
    files = [file for file in sorted(path.iterdir()) if file.is_file() and not (is_stray(file) or is_image(file))]
    if lists := _lists(files, config):
        return lists
    has_split_tables = any(split_of(file.name) == "train" and file.suffix.lower() not in COMPANIONS for file in files)
    return [Part(path)] if not has_split_tables and folder.has_companions else None


def _lists(files: list[Path], config: Config) -> list[Part]:
    cells = {file: paddle.first_cells(file, config.encoding) for file in files if file.name != PROGRESS_LIST}
    parts = [Part(file, split_of(file.name)) for file in cells if len(cells[file]) > 1 and paddle.is_list(cells[file])]
    # A list of everything, from which the others were drawn, would bring the test rows into training.
    if any(part.split == "train" for part in parts) and (whole := [str(part.path) for part in parts if not part.split]):
        log.warning("other lists beside them name their splits, so these are not read: %s", first_few(whole))
        return [part for part in parts if part.split]
    return parts
