"""What a folder of images holds: its splits, and for each the class folders or the table that gives the labels."""

import re
from collections.abc import Callable
from pathlib import Path

from tunebook import first_few, log
from tunebook.data import Part, Row, files_under, is_image, is_stray, metadata_file, split_of

TRAIN, VALIDATION, TEST = "train", "validation", "test"
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx")
# These win over other names for the same split, in this order. The .txt names are VTAB-1k's.
USUAL_NAMES = {
    TRAIN: ("train", "train800val200.txt", "train800.txt", "train.txt"),
    VALIDATION: ("val", "valid", "validation", "val200.txt", "val.txt"),
    TEST: ("test", "test.txt"),
}


def find_labelled(folder: Path) -> list[Part] | None:
    entries = _entries(folder)
    splits = {split: _choose(entries, split) for split in USUAL_NAMES}
    if splits[TEST] and any(entry.name.lower() in ("val200.txt", "val.txt") for entry in splits[VALIDATION]):
        splits[VALIDATION] = []  # VTAB's protocol trains on those images too.
    if _are_splits(splits, entries):
        parts = [
            Part(path, split)
            for split, chosen in splits.items()
            for entry in chosen
            for path in (_labels_in(entry) if entry.is_dir() else [entry])
        ]
        _warn_of_the_rest(folder, entries, parts)
        return parts
    if not has_images(folder) or any(folder.glob("*.parquet")):
        return None
    if len(inner := image_folders(folder)) == 1 and not is_flat(folder) and not _tables(folder):
        entries = _entries(inner[0])  # An archive often unpacks into a folder of its own.
        if _are_splits({split: _choose(entries, split) for split in USUAL_NAMES}, entries):
            return find_labelled(inner[0])
    return [Part(path, split_of(path.name) if path.is_file() else None) for path in _labels_in(folder)]


def find_unlabelled(folder: Path) -> list[Part] | None:
    return [Part(folder)] if has_images(folder) else None


def describer(root: Path, folders: list[Path]) -> Callable[[Path], Row]:
    """Gives an image in these class folders its label, and its split if its path names one."""
    names = {folder.name for folder in folders}
    are_all_splits = all(map(plain_split, names))
    by_stem = {split_of(file.stem) for folder in folders for file in files_under(folder) if is_image(file)}
    stems_name_splits = {TRAIN} < by_stem and None not in by_stem and not split_of(root.name)

    def describe(image: Path) -> Row:
        label, *between, _ = image.relative_to(root).parts
        if plain_split(label) and between and (are_all_splits or between[0] in names):  # test/cat/ beside cat/
            label, between = between[0], [label]
        split = next(filter(None, map(plain_split, between)), None)  # cat/test/1.png
        split = split or (split_of(image.stem) if stems_name_splits else None)  # cat/test_1.png
        return {"label": label, "split": split} if split else {"label": label}

    return describe


def plain_split(name: str) -> str | None:
    """Of a name that says nothing else. `test tube` and `bullet train` are classes."""
    return split_of(name.lower()) if name.isalpha() else None


def has_images(folder: Path) -> bool:
    return any(map(is_image, files_under(folder)))


def image_folders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir() and has_images(entry)]


def is_flat(folder: Path) -> bool:
    return any(map(is_image, _entries(folder)))


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.iterdir()) if not is_stray(entry)]


def _tables(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.suffix.lower() in TABLE_SUFFIXES and entry.is_file()]


def _has_labels(entry: Path) -> bool:
    """A class may be called "train", but then it holds images, and neither classes nor a table."""
    return entry.is_file() or not is_flat(entry) or bool(_tables(entry) or metadata_file(entry))


def _choose(entries: list[Path], split: str) -> list[Path]:
    usual = [entry for name in USUAL_NAMES[split] for entry in entries if entry.name.lower() == name]
    usual = [entry for entry in usual if _has_labels(entry)]
    if usual:
        return usual[:1]
    lists = [
        entry
        for entry in entries
        if entry.suffix.lower() in (*TABLE_SUFFIXES, ".txt")
        and plain_split(re.sub(r"[-_ ]?(list|labels?|data|split)$", "", entry.stem.lower())) == split
    ]
    folders = [entry for entry in entries if entry.is_dir() and split_of(entry.name) == split and has_images(entry)]
    return lists[:1] or [*filter(_has_labels, folders)] or folders


def _are_splits(splits: dict[str, list[Path]], entries: list[Path]) -> bool:
    """Names such as `seg_train` count only beside one for evaluation, and if most folders have such a name."""
    if any(entry.is_file() or (plain_split(entry.name) and _has_labels(entry)) for entry in splits[TRAIN]):
        return True
    named = [bool(split_of(entry.name)) for entry in entries if entry.is_dir()]
    return bool(splits[TRAIN] and (splits[VALIDATION] or splits[TEST])) and 2 * sum(named) > len(named)


def _labels_in(folder: Path) -> list[Path]:
    """Its tables, or else the folder itself."""
    if metadata := metadata_file(folder):
        return [metadata]
    inner, tables = image_folders(folder), _tables(folder)
    if tables and (len(inner) < 2 or is_flat(folder)):
        return tables
    if tables:
        log.warning(
            "the classes are the names of the folders in %s. If the labels are in %s, give that file instead",
            folder,
            first_few([*map(str, tables)]),
        )
    is_wrapper = [entry.name for entry in inner] == [folder.name] and not is_flat(folder) and not is_flat(inner[0])
    return _labels_in(inner[0]) if is_wrapper else [folder]


def _warn_of_the_rest(folder: Path, entries: list[Path], parts: list[Part]) -> None:
    """A list may name images in any folder."""
    has_lists = any(part.path in entries and part.path.is_file() for part in parts)
    rest = [
        entry.name
        for entry in entries
        if not any(part.path.is_relative_to(entry) for part in parts)
        and (not has_lists if entry.is_dir() or is_image(entry) else entry.suffix.lower() in (*TABLE_SUFFIXES, ".txt"))
    ]
    if rest:
        log.warning("%s has its splits, so these are not read: %s", folder, first_few(rest))
