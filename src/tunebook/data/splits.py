"""From a path that a user gives to the files and folders in it, each with the split that its name implies."""

import glob
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from tunebook.core.errors import InputError, first_few, log
from tunebook.data.formats.compressed import plain_name
from tunebook.data.media import files_under, is_image, is_stray

TRAIN, VALIDATION, TEST = "train", "validation", "test"
KNOWN = (TRAIN, VALIDATION, TEST, SKIP := "skip")
UNCLEAR = "unclear"  # of a file or folder that may or may not belong to the data
NO_SPLIT = "none"  # how --splits calls the rows that name no split
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "trainval", "训练", "训练集"), TRAIN),
    **dict.fromkeys(
        ("val", "valid", "validation", "valset", "dev", "eval", "evaluation", "验证", "验证集"), VALIDATION
    ),
    **dict.fromkeys(("test", "testing", "testset", "holdout", "heldout", "测试", "测试集"), TEST),
}
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow")
NOT_TABLES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


@dataclass(frozen=True)
class Part:
    path: Path
    split: str | None = None


FindParts = Callable[[Path], list[Part] | None]


def split_of(name: str) -> str | None:
    """Of a name such as `Training`, `dev-v1.1.json` or `rec_gt_test.txt`. One that names two splits names none."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    found = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    return found.pop() if len(found) == 1 else None


def choice_among(choices: Sequence[str], names: Sequence[str]) -> str | None:
    """What --splits says of the first of these names that it matches. Its names may have wildcards."""
    entries = [entry.lower().rpartition("=") for entry in choices]
    return next((split for name in names for own, _, split in entries if fnmatchcase(name.lower(), own)), None)


def chosen_split(part: Part, choices: Sequence[str]) -> str | None:
    """--splits may name a part by its file, with or without the suffix, by its folder, or by its split."""
    names = [part.path.name, part.path.name.partition(".")[0], str(part.path), part.path.parent.name]
    return choice_among(choices, [*names, *filter(None, [part.split])]) or part.split


def metadata_file(folder: Path) -> Path | None:
    """Hugging Face's list of a folder's images, with their labels or texts."""
    return next((path for path in sorted(folder.glob("metadata.*")) if _is_table(path)), None)


def split_folders(folder: Path) -> list[Part]:
    """Its subfolders that are named after splits, if one of them is the training split."""
    parts = [
        Part(path, split_of(path.name)) for path in sorted(folder.iterdir()) if path.is_dir() and not is_stray(path)
    ]
    return [part for part in parts if part.split] if any(part.split == TRAIN for part in parts) else []


def find_parts(path: Path, find_own: FindParts) -> list[Part]:
    """`path` is a file, a folder or a glob."""
    if not path.exists():
        matches = [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
        if not (matches := [match for match in matches if not is_stray(match)]):
            advice = ". To download it, give it as --data-url" * bool(re.match(r"[A-Za-z][\w+.-]+:/", str(path)))
            raise InputError(f"{path}: no such file or folder{advice}")
        return [part for match in matches for part in _named(find_parts(match, find_own), _below_fixed(path, match))]
    if not path.is_dir() or (path / "state.json").is_file():
        return [Part(path)]
    if metadata := metadata_file(path):
        return [Part(metadata)]
    if (own := find_own(path)) is not None:
        return own
    if folders := split_folders(path):
        return _inside(path, folders, find_own)

    tables = [file for file in sorted(path.iterdir()) if _is_table(file)]
    tables = tables or [file for file in files_under(path) if _is_table(file)]
    parts = [Part(file, _split_in(file.relative_to(path))) for file in tables]
    is_one_table = all(file.parent == path and file.suffix == ".parquet" for file in tables)
    if not parts or (is_one_table and len({part.split for part in parts}) == 1):
        return [Part(path, parts[0].split if parts else None)]
    deeper = (file for file in sorted(path.glob("*/*")) if file not in tables and not is_image(file))
    return parts + [Part(file, UNCLEAR) for file in deeper if _is_table(file) and not is_stray(file.parent)]


def _is_table(path: Path) -> bool:
    name = Path(plain_name(path).lower())
    return name.suffix in TABLE_SUFFIXES and name.name not in NOT_TABLES and not is_stray(path) and path.is_file()


def _split_in(relative: Path) -> str | None:
    return next(filter(None, map(split_of, reversed(relative.parts))), None)


def _below_fixed(pattern: Path, match: Path) -> Path:
    """What of a match the user has not written out. A folder called `tests` above it says nothing."""
    fixed = next(number for number, part in enumerate(pattern.parts) if glob.has_magic(part))
    return Path(*match.parts[fixed:])


def _named(parts: list[Part], name: Path) -> list[Part]:
    return [Part(part.path, part.split or _split_in(name)) for part in parts]


def _inside(root: Path, folders: list[Part], find_own: FindParts) -> list[Part]:
    parts = [Part(part.path, folder.split) for folder in folders for part in find_parts(folder.path, find_own)]
    # Where the splits are tables, a folder of images beside them is what their rows name.
    is_data = (
        _is_table if all(part.path.is_file() for part in parts) else lambda file: _is_table(file) or is_image(file)
    )
    others = [
        path for path in sorted(root.iterdir()) if path not in {each.path for each in folders} and not is_stray(path)
    ]
    unclear = [path for path in others if path.is_dir() and any(map(is_data, files_under(path)))]
    if rest := [path.name for path in others if path not in unclear]:
        log.info("%s has folders for its splits, so these are not read: %s", root, first_few(rest))
    return parts + [Part(part.path, UNCLEAR) for path in unclear for part in find_parts(path, find_own)]
