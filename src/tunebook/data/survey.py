"""One pass over a file's rows before step 1. The ranks share it, and the cache keeps it for a large file."""

import dataclasses
import hashlib
import operator
import os
import pickle
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tunebook.cache import cache_folder, keep, note_written
from tunebook.console import track
from tunebook.core.errors import BadRow
from tunebook.core.files import digest, new_file
from tunebook.data.fields import Fields, LeftOut, TooLong
from tunebook.data.finding import MissingMedia, noting_media_files
from tunebook.data.formats.pdf_tiff import DocumentPage
from tunebook.data.media import Media, file_of, media_digest
from tunebook.data.reader import GroupName, Reader
from tunebook.data.rows import Rows, as_text
from tunebook.data.splits import TEST, VALIDATION, split_of
from tunebook.data.workers import on_all_cores
from tunebook.hardware import ranks
from tunebook.settings.common import DataSettings
from tunebook.settings.marks import uses

CACHED_FROM_ROWS = 20_000  # From here on, all cores check a file too.
ROWS_PER_PART = 1000
SPLIT_COLUMNS = ("split", "data_split", "set", "data_set", "subset", "partition", "phase", "fold", "usage", "sheet")
MOST_SETTING_VALUES, ANOTHER_VALUE = 16, ...  # Rows may each have a prompt of their own.
HAS_IMAGES, MODEL_LABELLED = "has images", "model-labelled"  # in `numbers`
LABELLED_BY, MODEL = "labelled_by", "model"
TOOLKIT = Path(__file__).parents[1]


@dataclass
class Survey:
    """Rows go by their index in the file."""

    bad: dict[int, str] = field(default_factory=dict)
    only_missing: list[int] = field(default_factory=list)  # of those, the ones whose image is not there
    too_long: dict[int, int] = field(default_factory=dict)  # and the ones that need so many tokens
    left_out: list[int] = field(default_factory=list)
    unused: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    splits: dict[str, "array[int]"] = field(default_factory=dict)
    # For --val-ratio: each row's class, and pairs of a row and something that it holds.
    strata: dict[str, "array[int]"] = field(default_factory=dict)
    shares: "array[int]" = field(default_factory=lambda: array("q"))
    # To find rows again in other data: pairs of a row and the key of an input of it, or of an image or a passage.
    inputs: "array[int]" = field(default_factory=lambda: array("q"))
    contents: "array[int]" = field(default_factory=lambda: array("q"))
    # By the name in `Fields.numbers`, pairs of a row and its number.
    numbers: dict[str, "array[int]"] = field(default_factory=dict)
    # By a setting and its value, the rows that bring that value along.
    settings: dict[tuple[str, Any], "array[int]"] = field(default_factory=dict)
    # The files that rows name, each with its `_state`, and the sum of those. Only the cache keeps the files.
    files: dict[str, int] = field(default_factory=dict)
    media_state: int = 0

    def note_setting(self, name: str, value: Any, row: int) -> None:
        if (rows := self.settings.get((name, value))) is None:
            is_full = value is not None and sum(name == known for known, _ in self.settings) >= MOST_SETTING_VALUES
            rows = self.settings.setdefault((name, ANOTHER_VALUE if is_full else value), array("q"))
        rows.append(row)

    def add(self, other: "Survey") -> None:
        self.bad |= other.bad
        self.too_long |= other.too_long
        self.files |= other.files
        for name in ("only_missing", "left_out", "unused", "notes", "shares", "inputs", "contents"):
            operator.iadd(getattr(self, name), getattr(other, name))
        for name in ("splits", "strata", "settings", "numbers"):
            for key, members in getattr(other, name).items():
                getattr(self, name).setdefault(key, array("q")).extend(members)


def share_key(shared: Media | str) -> int:
    """Images are the same if their bytes are, and texts if their words are. A page stands for its document."""
    return int(digest(shared.split() if isinstance(shared, str) else media_digest(file_of(shared)))[:15], 16)


def content_key(parts: Iterable[Media | str], digest_of: Callable[[Media], str]) -> int:
    """Runs store these keys, so the rule must stay. Images count by their bytes, and texts by their words."""
    text = "\0".join([" ".join(part.split()) if isinstance(part, str) else digest_of(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), signed=True)


def input_key(parts: Iterable[Media | str], digest_of: Callable[[Media], str]) -> int:
    return content_key(("input", *parts), digest_of)


def _content_of(shared: Media | str, folder: Path) -> Media | str:
    """A page stands for its document. A group's name holds only among the files of one folder."""
    if isinstance(shared, GroupName):
        return f"{folder.absolute()} {shared}"
    return shared.file if isinstance(shared, DocumentPage) else shared


def take_split(fields: Fields) -> str | None:
    """A column with a vaguer name than `split` counts only where it names a known split."""
    for name in () if fields.keys().isdisjoint(SPLIT_COLUMNS) else SPLIT_COLUMNS:
        value = fields.get(name)
        if isinstance(value, str) and (split := split_of(value) or (name == "split" and value.strip().lower())):
            del fields[name]
            return split
    return None


def take_group(fields: Fields) -> list[GroupName]:
    """The user's own group, such as a patient, as something that its rows share. Spreadsheets write 12 as 12.0."""
    name = as_text(fields.pop("group"), "the group").strip().removesuffix(".0")
    return [GroupName(f"\0group {name}")] if name else []


def survey_rows(
    rows: Rows,
    fields_of: Callable[[int], Fields],
    reader: Reader[Any],
    config: DataSettings,
    *,
    for_split: bool,
    with_keys: bool,
) -> Survey:
    """Every rank must call this. The keys take reading every image."""
    path = _cache_path(rows, reader, config, (for_split, with_keys)) if len(rows) >= CACHED_FROM_ROWS else None
    if survey := ranks.on_main(lambda: path and _read_cached(keep(path))):
        return survey
    look = partial(_survey_of, fields_of=fields_of, reader=reader, for_split=for_split, with_keys=with_keys)

    def own_share() -> Survey:
        mine = range(ranks.rank(), len(rows), ranks.world_size())
        parts = [mine[start : start + ROWS_PER_PART] for start in range(0, len(mine), ROWS_PER_PART)]
        found = on_all_cores(look, parts, config) if path else map(look, parts)
        return _joined(track(found, f"checking {rows.path.name}, in thousands of rows", len(parts)))

    survey = _joined(ranks.together(own_share))
    survey.media_state = sum(survey.files.values())
    # The key does not cover the host, so a row that lacks a font must be looked at again.
    if path and ranks.is_main() and not any("install" in problem for problem in survey.bad.values()):
        with suppress(OSError):  # Without a cache, the next run looks again.
            path.parent.mkdir(parents=True, exist_ok=True)
            with new_file(path) as hidden:
                hidden.write_bytes(pickle.dumps(survey))
            note_written(path)
    return dataclasses.replace(survey, files={})


def _joined(parts: Iterable[Survey]) -> Survey:
    whole = Survey()
    for part in parts:
        whole.add(part)
    return whole


def _survey_of(
    indices: range, fields_of: Callable[[int], Fields], reader: Reader[Any], for_split: bool, with_keys: bool
) -> Survey:
    survey = Survey()
    digest_of = lru_cache(maxsize=256)(media_digest)
    with noting_media_files() as files:
        for index in indices:
            try:
                fields = fields_of(index)
                if split := take_split(fields):
                    survey.splits.setdefault(split, array("q")).append(index)
                if fields.get(LABELLED_BY) == MODEL:
                    del fields[LABELLED_BY]
                    fields.numbers[MODEL_LABELLED] = 1
                    fields.notes.append("are model-labelled, and so never evaluated on")
                whole_row = "" if reader.asks else repr({name: fields[name] for name in fields if name != "id"})
                record = reader.parse(fields)
                if reader.check and split not in (VALIDATION, TEST):
                    reader.check(record)
                fields.pop("id", None)
                group = take_group(fields) if "group" in fields else []
            except LeftOut as reason:
                survey.left_out.append(index)
                survey.notes[f"are left out: {reason}"] += 1
            except BadRow as error:
                survey.bad[index] = str(error)
                survey.only_missing += [index] * isinstance(error, MissingMedia)
                survey.too_long |= {index: error.tokens} if isinstance(error, TooLong) else {}
            else:
                if unused := fields.unused():
                    survey.unused.update(set(unused))
                if fields.notes:
                    survey.notes.update(set(fields.notes))
                for name, value in fields.settings.items():
                    survey.note_setting(name, value, index)
                for name, number in fields.numbers.items():
                    survey.numbers.setdefault(name, array("q")).extend((index, number))
                if with_keys:
                    held = [*reader.shares(record), *group]
                    for parts in reader.asks(record) if reader.asks else [[whole_row, *held]]:
                        survey.inputs.extend((index, input_key(parts, digest_of)))
                    for shared in held:
                        survey.contents.extend((index, content_key([_content_of(shared, fields.folder)], digest_of)))
                    if held and not all(isinstance(shared, str) for shared in held):
                        survey.numbers.setdefault(HAS_IMAGES, array("q")).extend((index, 1))
                if with_keys and for_split:
                    survey.shares.extend(survey.inputs[-2:])  # Rows that ask the same stay together too.
                    survey.shares.extend(each for shared in held for each in (index, share_key(shared)))
                    survey.strata.setdefault(reader.stratum(record) if reader.stratum else "", array("q")).append(index)
    survey.files = {str(path): _state(path) for path in files}
    return survey


def _state(path: Path | str) -> int:
    """It changes when the file comes, goes or is written, even in place and with its old date."""
    with suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116
        return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return 0


def _cache_path(rows: Rows, reader: Reader[Any], config: DataSettings, extras: object) -> Path:
    """An edit to the recipe's or the toolkit's code makes a new entry too."""
    recipe = getattr(sys.modules.get(type(config).__module__.rpartition(".")[0]), "__path__", ())
    files = [path for folder in (TOOLKIT, *recipe) for path in sorted(Path(folder).rglob("*.py"))]
    code = [(path.name, path.stat().st_mtime_ns) for path in files]
    settings = {
        name: value
        for name, value in dataclasses.asdict(config).items()
        if uses(type(config), "check", name) and not name.endswith(("data_path", "data_paths", "_url", "_command"))
    }
    for name in ("config", "load", "device", "data_weights", "max_samples", "val_ratio", "allow_overlap", "splits"):
        settings.pop(name, None)
    places = rows.path.absolute(), (config.data_dir or rows.path).absolute()
    undecided = getattr(config, "undecided", ())
    key = digest(rows.fingerprint, places, rows.encoding, reader.purpose, extras, settings, undecided, code)
    return cache_folder() / "surveys" / key


def _read_cached(path: Path) -> Survey | None:
    with suppress(OSError, pickle.UnpicklingError, EOFError):
        survey: Survey = pickle.loads(path.read_bytes())
        if all(_state(file) == state for file, state in survey.files.items()):
            return dataclasses.replace(survey, files={})
    return None
