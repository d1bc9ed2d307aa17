"""Lists labelled pictures: class folders, tables, and VTAB's list files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunebook.core import BadRow, InputError, first_few, log
from tunebook.core.data import (
    Media,
    Records,
    Row,
    Rows,
    arrow_files,
    as_text,
    files_under,
    find_media,
    image_rows,
    is_image,
    is_stray,
    open_rows,
    read_text,
)

from .config import Config

IMAGE_COLUMNS = ("image", "image_path", "img", "path", "file", "file_name", "filename")
LABEL_COLUMNS = ("label", "class", "category", "target")
# In order of preference. The .txt names are VTAB-1k's.
TRAINING_SPLITS = ("train", "train800val200.txt", "train800.txt", "train.txt")
HELD_OUT_SPLITS = ("val", "valid", "validation", "test", "test.txt", "val200.txt", "val.txt")


@dataclass(frozen=True)
class Picture:
    media: Media
    label: str | None
    name: str | None  # its path as the data gives it


def find_splits(path: Path) -> tuple[Path, Path | None]:
    """The training and held-out parts of a folder that has such parts. Anything else is all training data."""
    entries = {entry.name.lower(): entry for entry in path.iterdir()} if path.is_dir() else {}
    training = next((entries[name] for name in TRAINING_SPLITS if name in entries), None)
    held_out = next((entries[name] for name in HELD_OUT_SPLITS if name in entries), None)
    # A class may be called "train", but then it holds pictures, not classes.
    if training is None or (training.is_dir() and any(map(is_image, training.iterdir()))):
        return path, None
    return training, held_out


def open_pictures(path: Path, config: Config, *, labelled: bool = True) -> Records[Picture]:
    if path.is_dir() and not arrow_files(path):
        rows, folder = _class_folders(path) if labelled else image_rows([path]), Path()
    elif path.suffix.lower() == ".txt":
        rows = Rows.from_values(path, _list_file(path), unit="line")
        folder = config.data_dir or path.parent
    elif is_image(path) and not labelled:
        rows, folder = image_rows([path]), Path()
    else:
        rows, folder = open_rows(path, IMAGE_COLUMNS + LABEL_COLUMNS), config.data_dir or path.parent
    return parse_pictures(rows, folder, config, labelled=labelled)


def parse_pictures(rows: Rows, folder: Path, config: Config, *, labelled: bool) -> Records[Picture]:
    def parse(row: Row) -> Picture:
        image, label = _first(row, IMAGE_COLUMNS), _first(row, LABEL_COLUMNS)
        if image is None:
            raise BadRow(f"it has no image; its fields are {', '.join(row)}")
        if isinstance(label, float) and label.is_integer():
            label = int(label)
        name = None if label is None else as_text(label, "the label").strip() or None
        if labelled and name is None:
            raise BadRow("it has no label")
        is_path = isinstance(image, str) and not image.startswith("data:")
        return Picture(find_media(image, folder), name, str(image) if is_path else None)

    return Records(rows, parse, config.on_bad_row)


def _first(row: Row, names: Sequence[str]) -> object:
    return next((row[name] for name in names if name in row), None)


def _class_folders(root: Path) -> Rows:
    classes = sorted(entry for entry in root.iterdir() if entry.is_dir() and not is_stray(entry))
    if not classes:
        raise InputError(f"{root} has no class folders")
    if loose := [entry.name for entry in sorted(root.iterdir()) if is_image(entry) and not is_stray(entry)]:
        raise InputError(f"{root} has pictures outside its class folders: {first_few(loose)}")
    if empty := [folder.name for folder in classes if not any(map(is_image, files_under(folder)))]:
        log.warning("these folders of %s hold no pictures, so they are no classes: %s", root, first_few(empty))
    return image_rows(classes, root, lambda image: {"label": image.relative_to(root).parts[0]})


def _list_file(path: Path) -> Iterator[tuple[int, Row]]:
    """Each line is a path, white space, and a label."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            yield number, dict(zip(("image", "label"), line.strip().rsplit(maxsplit=1), strict=False))
