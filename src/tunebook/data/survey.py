"""One pass over a file's rows before step 1. The ranks share it, and the cache keeps it for a large file."""

import dataclasses
import os
import pickle
import sys
from array import array
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunebook.cache import cache_folder
from tunebook.console import track
from tunebook.core.errors import BadRow
from tunebook.core.files import digest, new_file
from tunebook.data.fields import Fields, LeftOut
from tunebook.data.images import Media, MissingMedia, file_of, media_digest, noting_media_files
from tunebook.data.reader import Reader
from tunebook.data.rows import Rows, as_text
from tunebook.data.splits import split_of
from tunebook.hardware import ranks
from tunebook.settings.common import DataSettings
from tunebook.settings.marks import uses

CACHED_FROM_ROWS = 20_000
SPLIT_COLUMNS = ("split", "data_split", "set", "data_set", "subset", "partition", "phase", "fold", "usage", "sheet")
MOST_SETTING_VALUES, ANOTHER_VALUE = 16, ...  # Rows may each have a prompt of their own.
TOOLKIT = Path(__file__).parents[1]


@dataclass
class Survey:
    """Rows go by their index in the file."""

    bad: dict[int, str] = field(default_factory=dict)
    only_missing: list[int] = field(default_factory=list)  # of those, the ones whose image is not there
    left_out: list[int] = field(default_factory=list)
    unused: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    splits: dict[str, "array[int]"] = field(default_factory=dict)
    # For --val-ratio: each row's class, and pairs of a row and something that it holds.
    strata: dict[str, "array[int]"] = field(default_factory=dict)
    shares: "array[int]" = field(default_factory=lambda: array("q"))
    # By a setting and its value, the rows that bring that value along.
    settings: dict[tuple[str, Any], "array[int]"] = field(default_factory=dict)
    # The files that rows name, each with its `_state`, and the sum of those. Only the cache keeps the files.
    files: dict[str, int] = field(default_factory=dict)
    media_state: int = 0

    def note_setting(self, name: str, value: Any, row: int) -> None:
        is_new = value is not None and (name, value) not in self.settings
        if is_new and sum(name == known for known, _ in self.settings) >= MOST_SETTING_VALUES:
            value = ANOTHER_VALUE
        self.settings.setdefault((name, value), array("q")).append(row)

    def add(self, other: "Survey") -> None:
        self.bad |= other.bad
        self.files |= other.files
        for name in ("only_missing", "left_out", "unused", "notes", "shares"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in ("splits", "strata", "settings"):
            for key, members in getattr(other, name).items():
                getattr(self, name).setdefault(key, array("q")).extend(members)


def share_key(shared: Media | str) -> int:
    """Images are the same if their bytes are, and texts if their words are. A page stands for its document."""
    return int(digest(shared.split() if isinstance(shared, str) else media_digest(file_of(shared)))[:15], 16)


def take_split(fields: Fields) -> str | None:
    """A column with a vaguer name than `split` counts only where it names a known split."""
    for name in SPLIT_COLUMNS:
        value = fields.get(name)
        if isinstance(value, str) and (split := split_of(value) or (name == "split" and value.strip().lower())):
            del fields[name]
            return split
    return None


def take_group(fields: Fields) -> list[str]:
    """The user's own group, such as a patient, as something that its rows share. Spreadsheets write 12 as 12.0."""
    value = fields.pop("group", None)
    name = "" if value is None else as_text(value, "the group").strip().removesuffix(".0")
    return [f"\0group {name}"] if name else []


def survey_rows(
    rows: Rows, fields_of: Callable[[int], Fields], reader: Reader[Any], config: DataSettings, *, for_split: bool
) -> Survey:
    """Every rank must call this."""
    path = _cache_path(rows, reader, config, for_split) if len(rows) >= CACHED_FROM_ROWS else None
    if survey := ranks.on_main(lambda: path and _read_cached(path)):
        return survey
    survey = Survey()
    for part in ranks.together(lambda: _survey_share(rows, fields_of, reader, for_split)):
        survey.add(part)
    survey.media_state = sum(survey.files.values())
    if path and ranks.is_main():
        with suppress(OSError):  # Without a cache, the next run looks again.
            path.parent.mkdir(parents=True, exist_ok=True)
            with new_file(path) as hidden:
                hidden.write_bytes(pickle.dumps(survey))
    return dataclasses.replace(survey, files={})


def _survey_share(rows: Rows, fields_of: Callable[[int], Fields], reader: Reader[Any], for_split: bool) -> Survey:
    survey, mine = Survey(), range(ranks.rank(), len(rows), ranks.world_size())
    with noting_media_files() as files:
        for index in track(mine, f"checking {rows.path.name}", len(mine)):
            try:
                fields = fields_of(index)
                if split := take_split(fields):
                    survey.splits.setdefault(split, array("q")).append(index)
                record = reader.parse(fields)
                fields.pop("id", None)
                group = take_group(fields)
            except LeftOut as reason:
                survey.left_out.append(index)
                survey.notes[f"are left out: {reason}"] += 1
            except BadRow as error:
                survey.bad[index] = str(error)
                survey.only_missing += [index] * isinstance(error, MissingMedia)
            else:
                if unused := fields.unused():
                    survey.unused.update(set(unused))
                if fields.notes:
                    survey.notes.update(set(fields.notes))
                for name, value in fields.settings.items():
                    survey.note_setting(name, value, index)
                if for_split:
                    survey.shares.extend(
                        each for shared in (*reader.shares(record), *group) for each in (index, share_key(shared))
                    )
                    survey.strata.setdefault(reader.stratum(record) if reader.stratum else "", array("q")).append(index)
    survey.files = {str(path): _state(path) for path in files}
    return survey


def _state(path: Path | str) -> int:
    """It changes when the file comes, goes or is written, even in place and with its old date."""
    with suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116
        return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return 0


def _cache_path(rows: Rows, reader: Reader[Any], config: DataSettings, for_split: bool) -> Path:
    """An edit to the recipe's or the toolkit's code makes a new entry too."""
    recipe = getattr(sys.modules.get(type(config).__module__.rpartition(".")[0]), "__path__", ())
    files = [path for folder in (TOOLKIT, *recipe) for path in sorted(Path(folder).rglob("*.py"))]
    code = [(path.name, path.stat().st_mtime_ns) for path in files]
    settings = {
        name: value
        for name, value in dataclasses.asdict(config).items()
        if uses(type(config), "check", name) and not name.endswith(("data_path", "data_paths", "_url", "_command"))
    }
    for name in ("config", "load", "device", "data_weights", "max_samples", "val_ratio"):
        settings.pop(name, None)
    places = rows.path.absolute(), (config.data_dir or rows.path).absolute()
    undecided = getattr(config, "undecided", ())
    key = digest(rows.fingerprint, places, rows.encoding, reader.purpose, for_split, settings, undecided, code)
    return cache_folder() / "surveys" / key


def _read_cached(path: Path) -> Survey | None:
    with suppress(OSError, pickle.UnpicklingError, EOFError):
        survey: Survey = pickle.loads(path.read_bytes())
        if all(_state(file) == state for file, state in survey.files.items()):
            return dataclasses.replace(survey, files={})
    return None
