"""Reads labelled images: class folders, tables, and list files such as VTAB's."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from tunebook import BadRow, InputError, first_few, log
from tunebook.data import (
    Fields,
    Media,
    Reader,
    Row,
    Rows,
    Unlabelled,
    arrow_files,
    files_under,
    find_media,
    image_rows,
    is_image,
    is_stray,
    lower_keys,
    read_text,
    split_of,
)

from ..config import Config
from .labels import LABEL_COLUMNS, MARKS, take_label, take_labels
from .layout import describer, find_labelled, find_unlabelled, has_images, is_flat

IMAGE_COLUMNS = ("image", "image_path", "img", "path", "file", "file_name", "filename", "filepath", "file_path")
LINES_SEARCHED_FOR_HEADER = 20
# A path may have spaces, and so may a label.
LIST_LINE = re.compile(r"(.+\.(?:jpe?g|png|bmp|gif|tiff?|webp))(?:[\s,;]+(.*))?", re.IGNORECASE)
# Other trainers act on these. Each has the values that change nothing.
UNREAD_FIELDS = {
    **dict.fromkeys(("is_valid", "is_val", "is_test"), ("", "0", "false")),
    **dict.fromkeys(("is_train", "is_training_img"), ("", "1", "true")),
    "sample_weight": ("", "1", "1.0"),
}


@dataclass(frozen=True)
class LabelledImage:
    media: Media
    label: str | None  # as it is spelled in this row
    name: str | None  # its path as the data gives it
    labels: tuple[str, ...] | None = None  # with --multi-label, for which `label` joins them
    group_is_mark: bool = False  # Its classes are columns of 0 or 1, and `group` looks like one of them.


def image_reader(config: Config, *, labelled: bool = True) -> Reader[LabelledImage]:
    columns = (*IMAGE_COLUMNS, *LABEL_COLUMNS, *lower_keys(dict(entry.split("=") for entry in config.columns)))

    def parse(fields: Fields) -> LabelledImage:
        if (image := fields.take(*IMAGE_COLUMNS)) is None:
            raise _lacking("image", fields)
        name = image if isinstance(image, str) and not image.startswith("data:") else None
        group_is_mark = not fields.keys() & {*LABEL_COLUMNS} and str(fields.get("group")).strip().lower() in MARKS
        labels = take_labels(fields, name, is_strict=labelled) if config.multi_label else None
        label = take_label(fields, name, is_strict=labelled) if labels is None else ";".join(sorted(labels))
        if labelled and label is None:
            raise _lacking("label", fields)
        if labelled:
            _refuse_unread_fields(fields)
        return LabelledImage(find_media(image, fields.folder), label, name, labels, group_is_mark)

    def open_own(path: Path) -> Rows | None:
        if path.is_dir() and not arrow_files(path):
            return _class_folders(path) if labelled else image_rows([path])
        if is_image(path):
            if labelled:
                raise Unlabelled(f"{path} is an image without a label. Give class folders, or a table of labels")
            return image_rows([path])
        return _list_file(path, columns, config.encoding) if path.suffix.lower() == ".txt" else None

    return Reader(
        parse=parse,
        columns=columns,
        open=open_own,
        find_parts=find_labelled if labelled else find_unlabelled,
        shares=lambda record: [record.media],
        asks=lambda record: [[record.media]],
        stratum=lambda record: record.label or "",
        purpose=f"labelled: {labelled}" + " multi-label" * config.multi_label,
    )


def _lacking(what: str, fields: Fields) -> BadRow:
    others = ", ".join(name for name in fields if name != "id")
    advice = f". Its other fields are {others}; --columns THEIRS={what} names the right one"
    return BadRow(f"it has no {what}{advice if others else ''}")


def _refuse_unread_fields(fields: Fields) -> None:
    for name in sorted(fields.keys() & UNREAD_FIELDS.keys()):
        if (value := str(fields[name]).strip().lower()) not in UNREAD_FIELDS[name]:
            advice = "Samples have no weights here" if name == "sample_weight" else "Name splits in a column `split`"
            raise BadRow(f"its {name} is {value}, which is not read. {advice}, or give --ignore-fields {name}")


def _class_folders(root: Path) -> Rows:
    entries = [entry for entry in sorted(root.iterdir()) if not is_stray(entry)]
    classes = [entry for entry in entries if entry.is_dir()]
    # Test images without labels are often in one folder, for loaders that insist on a class.
    is_filler = split_of(root.name) and [entry.name for entry in classes] in (["images"], [root.name])
    if is_filler or not any(map(has_images, classes)):
        if not has_images(root):
            kinds = first_few(sorted({file.suffix.lower() for file in files_under(root)} - {""}))
            advice = f", only {kinds} files. Convert images to PNG or JPEG, or name the list of them" if kinds else ""
            raise InputError(f"{root} holds no images in a form that is read here{advice}")
        raise Unlabelled(f"{root} has no labels: it holds neither class folders nor a table")
    if is_flat(root):
        loose = [entry.name for entry in entries if is_image(entry)]
        raise InputError(f"{root} has images outside its class folders: {first_few(loose)}")
    if empty := [folder.name for folder in classes if not has_images(folder)]:
        log.warning("these folders of %s hold no images, so they are no classes: %s", root, first_few(empty))
    rows = image_rows(classes, root, describer(root, classes))
    rows.form = "class folders"
    return rows


def _list_file(path: Path, columns: Collection[str], encoding: str | None) -> Rows | None:
    """Each line is a path and a label. None for a table with a header, or for JSON."""
    lines = [line.strip() for line in read_text(path, encoding=encoding).split("\n")]
    if next(filter(None, lines), "").startswith(("{", "[{", "[ ")) or "[" in lines[:1]:
        return None
    for line in lines[:LINES_SEARCHED_FOR_HEADER]:
        names = lower_keys(dict.fromkeys((cell.strip('" ') for cell in re.split(r"[\t,;|]", line)), ""))
        if names.keys() & set(columns) and not re.search(r"\.\w{3,4}\b", line):  # A class may be called "file".
            return None

    def rows() -> Iterator[tuple[int, Row]]:
        for number, line in enumerate(lines, start=1):
            if line and not (number == 1 and set(line.lower().split()) <= set(columns)):
                found = LIST_LINE.fullmatch(line)
                cells = found.groups() if found else line.rsplit(maxsplit=1)
                yield number, dict(zip(("image", "label"), cells, strict=False))

    listed = Rows.from_values(path, rows(), unit="line")
    listed.form, listed.encoding = "a list of paths and labels", encoding
    return listed
