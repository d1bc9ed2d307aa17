"""From the flags to records: finds the files, honours the splits that they name, and says what it has found."""

import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tunebook.core.errors import InputError, first_few, log
from tunebook.data.bad_rows import apply_policy
from tunebook.data.fields import Naming
from tunebook.data.formats.compressed import plain_name, unpacked
from tunebook.data.formats.hub import data_set_parts
from tunebook.data.in_memory import is_table_file
from tunebook.data.media import files_under, is_image
from tunebook.data.pinned_rows import PinnedRows
from tunebook.data.reader import Reader
from tunebook.data.rows import Rows, Unlabelled, open_rows
from tunebook.data.selection import File, Selection, Share
from tunebook.data.splits import (
    KNOWN,
    NO_SPLIT,
    SKIP,
    TEST,
    TRAIN,
    UNCLEAR,
    VALIDATION,
    Part,
    choice_among,
    chosen_split,
    find_parts,
    split_of,
)
from tunebook.settings.common import DataSettings

T = TypeVar("T")

NamedParts = list[tuple[str, Part]]  # each with its source's name
BySplit = dict[str | None, list[Share[T]]]


def given_training(
    config: DataSettings,
    reader: Reader[T],
    eval_reader: Reader[T],
    pinned: PinnedRows,
    *,
    ratio_is_fallback: bool = False,
    for_split: bool = False,
) -> tuple[Selection[T], Selection[T] | None]:
    """The training records, and those of --eval-data-path or found beside them. With --val-ratio they can be split."""
    parts = _with_clear_splits(find_named_parts(config.data_paths, reader), config, pinned, training=True)
    is_held_out = [part.split in (VALIDATION, TEST) for _, part in parts]
    if all(is_held_out) and len(config.data_paths) == 1 and split_of(config.data_paths[0].name):
        log.warning("%s is named like evaluation data, and is trained on as asked", config.data_path)
        parts, is_held_out = [(name, Part(part.path)) for name, part in parts], [False] * len(parts)
    beside = [entry for entry, held in zip(parts, is_held_out, strict=True) if held]
    if config.eval_data_path or (config.val_ratio and not ratio_is_fallback):
        _refuse_dropping(parts, config, pinned)
    for_split |= bool(config.val_ratio) and not config.eval_data_path and not (ratio_is_fallback and beside)

    found = open_parts([entry for entry in parts if entry not in beside], reader, config, pinned, for_split=for_split)
    _refuse_other_splits(found, {None, TRAIN, VALIDATION, TEST}, pinned)
    if not (shares := found.get(None, []) + found.get(TRAIN, [])):
        raise InputError(f"{first_few([*map(str, config.data_paths)])} holds no training rows, only other splits")
    if len(config.data_paths) > 1:  # in the order given, which is that of --data-weights
        shares.sort(key=lambda share: [name for name, _ in parts].index(share.file.source))
    training, held_out = select(shares, config, "training"), None

    if config.eval_data_path:
        held_out = given_evaluation(config, eval_reader, pinned)
    elif ratio_is_fallback or not config.val_ratio:
        held_out = _found_held_out(found, beside, eval_reader, config, pinned)
    if held_out is None and config.val_ratio and not for_split:  # What lay beside it had no labels.
        files = [File(s.file.rows, s.file.source, reader, config, pinned, for_split=True) for s in shares]
        training = Selection([replace(s, file=f) for s, f in zip(shares, files, strict=True)], training.problems)
    return training, held_out


def given_evaluation(config: DataSettings, reader: Reader[T], pinned: PinnedRows) -> Selection[T]:
    """Of a source that has splits it takes the validation split, or else the test split."""
    shares, named = [], find_named_parts(config.eval_data_paths, reader)
    for name, parts in by_source(_with_clear_splits(named, config, pinned, training=False)).items():
        wanted = next((each for each in (VALIDATION, TEST) if any(part.split == each for part in parts)), None)
        found = open_parts(
            [(name, part) for part in parts if not wanted or part.split == wanted], reader, config, pinned
        )
        if wanted := next((each for each in (VALIDATION, TEST) if each in found), None):
            _refuse_other_splits(found, {wanted, TRAIN, TEST}, pinned)
        shares += found[wanted] if wanted else [share for each in found.values() for share in each]
    if not shares:
        raise InputError("--splits leaves no evaluation rows")
    return select(shares, config, "evaluation")


def _with_clear_splits(parts: NamedParts, config: DataSettings, pinned: PinnedRows, *, training: bool) -> NamedParts:
    """A file beside `train.jsonl` and `test.jsonl` may hold further rows, or the test rows again."""
    parts = [(name, replace(part, split=chosen_split(part, config.splits))) for name, part in parts]
    splits = {name: {part.split for part in own} for name, own in by_source(parts).items()}

    def is_unclear(name: str, split: str | None) -> bool:
        has_held_out = not splits[name].isdisjoint((VALIDATION, TEST))
        is_needed = has_held_out and (TRAIN in splits[name] or not training)
        return (
            split == UNCLEAR or (is_needed and split is None) or (not training and has_held_out and split not in KNOWN)
        )

    if unclear := [part.path for name, part in parts if is_unclear(name, part.split)]:
        names = first_few([*map(str, unclear)])
        is_unique = sum(part.path.name == unclear[0].name for _, part in parts) == 1
        name = unclear[0].name if is_unique else unclear[0].parent.name
        _refuse_unread(f"it is not clear which split these belong to: {names}", name, pinned)
    if not (kept := [(name, part) for name, part in parts if part.split != SKIP and part.path not in unclear]):
        raise InputError("--splits leaves no data")
    return kept


def _refuse_dropping(parts: NamedParts, config: DataSettings, pinned: PinnedRows) -> None:
    """With no `train` beside it, a file such as `blood_test.jsonl` was most likely named to be trained on."""
    given = {*config.data_paths} - {*config.eval_data_paths}
    for _, part in () if any(part.split == TRAIN for _, part in parts) else parts:
        if part.split and part.path in given and not chosen_split(Part(part.path), config.splits):
            _refuse_unread(
                f"{part.path} is named like a {part.split} split, and would not be used", part.path.name, pinned
            )


def _refuse_other_splits(found: BySplit[Any], expected: Collection[str | None], pinned: PinnedRows) -> None:
    for split in sorted(found.keys() - {*expected}, key=str):
        count = sum(len(share.rows) for share in found[split])
        cause = f"belong to the split {split!r:.60}, which has no known use" if split else "name no split, as others do"
        _refuse_unread(f"{count} row(s) of {found[split][0].file.rows.path} {cause}", split or NO_SPLIT, pinned)


def _refuse_unread(cause: str, name: str, pinned: PinnedRows) -> None:
    if not pinned.has_begun:
        raise InputError(
            f"{cause}. Choose, as in --splits {shlex.quote(f'{name}=train')}, or =validation, =test or =skip"
        )
    log.warning("%s. This run goes on without them", cause)


def _found_held_out(
    found: BySplit[T], beside: NamedParts, reader: Reader[T], config: DataSettings, pinned: PinnedRows
) -> Selection[T] | None:
    """Each source's validation split, or else its test split."""
    shares: list[Share[T]] = []
    for name in dict.fromkeys(
        [*(name for name, _ in beside), *(s.file.source for each in found.values() for s in each)]
    ):
        for split in (VALIDATION, TEST):
            own = [share for share in found.get(split, ()) if share.file.source == name]
            parts = [(name, part) for each, part in beside if (each, part.split) == (name, split)]
            try:
                opened = open_parts(parts, reader, config, pinned)
            except Unlabelled as reason:
                log.warning("%s, so it is not used for evaluation", reason)
                continue
            own += [share for each in opened.values() for share in each]
            if any(len(share.kept) for share in own):
                log.info("the %s split of %s is for evaluation", split, name)
                shares += own
                break
            if problems := [problem for share in own for problem in share.problems]:
                log.warning("no row of the %s split can be scored, so it is not used: %s", split, problems[0])
    return select(shares, config, "evaluation") if shares else None


def find_named_parts(paths: Sequence[Path], reader: Reader[Any]) -> NamedParts:
    found = []
    for name, path in zip(_source_names(paths), paths, strict=True):
        parts = data_set_parts(path, reader.find_parts)
        if parts is None:
            parts = find_parts(path, reader.find_parts)
            own = split_of(path.name) if path.exists() else None
            parts = [Part(part.path, part.split or own) if len(parts) == 1 else part for part in parts]
        found += [(name, part) for part in parts]
    counts = Counter(part.path.resolve() for _, part in found)
    if twice := [str(path) for path, count in counts.items() if count > 1]:
        raise InputError(f"{first_few(twice)} would be read twice. To repeat a source, use --data-weights")
    return found


def _source_names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    ends = [[*path.absolute().parts[1:-1], Path(plain_name(path)).stem or path.absolute().name] for path in paths]
    for length in range(1, max(map(len, ends)) + 1):
        if len(set(names := ["-".join(end[-length:]) for end in ends])) == len(paths):
            return names
    return [f"{path.name}-{number}" for number, path in enumerate(paths, start=1)]


def by_source(parts: NamedParts) -> dict[str, list[Part]]:
    return {name: [part for own, part in parts if own == name] for name, _ in parts}


def rows_of(path: Path, reader: Reader[Any], config: DataSettings) -> Rows:
    content = unpacked(path) if path.is_file() else path
    rows = reader.open(content)
    if rows is not None and content != path:
        rows.path, rows.folder = path, None
    if rows is None:
        rows = open_rows(path, [*reader.columns, *Naming.of(config).renamed], encoding=config.encoding)
    if is_table_file(path) and not config.data_dir:
        rows.folder = Path()
    if path.stem == "metadata" and (images := sum(map(is_image, files_under(path.parent)))) > len(rows):
        log.warning("%s has %d rows for %d images; those that it does not list are left out", path, len(rows), images)
    return rows


def open_parts(
    parts: NamedParts, reader: Reader[T], config: DataSettings, pinned: PinnedRows, *, for_split: bool = False
) -> BySplit[T]:
    """A split that a row names wins over that of its file."""
    found: BySplit[T] = {}
    for name, part in parts:
        file = File(
            pinned.as_first_listed(rows_of(part.path, reader, config)),
            name,
            reader,
            config,
            pinned,
            for_split=for_split,
        )
        splits = {split: np.sort(rows) for split, rows in file.survey.splits.items()}
        rest = np.delete(np.arange(len(file.rows)), np.concatenate([np.zeros(0, int), *splits.values()]))
        default = TRAIN if part.split is None and TRAIN in splits else part.split
        if len(rest) or not splits:
            splits[default] = np.sort(np.concatenate([splits.get(default, rest[:0]), rest]))  # type: ignore[index, arg-type]
        for split, rows in _as_chosen(splits, config.splits).items():
            found.setdefault(split, []).append(Share(file, rows))
        sizes = ", ".join(f"{len(rows)} {split or 'without a split'}" for split, rows in splits.items())
        log.info("%s: %s, %d row(s)%s", part.path, file.rows.form, len(file.rows), f": {sizes}" * any(splits))
    return found


def _as_chosen(splits: dict[Any, np.ndarray], choices: Sequence[str]) -> dict[str | None, np.ndarray]:
    chosen: dict[str | None, np.ndarray] = {}
    for own, rows in splits.items():
        if (split := choice_among(choices, [own or NO_SPLIT]) or own) != SKIP:
            chosen[split] = np.union1d(chosen[split], rows) if split in chosen else rows
    return chosen


def select(shares: list[Share[T]], config: DataSettings, purpose: str) -> Selection[T]:
    for file in dict.fromkeys(share.file for share in shares):
        if not len(file.rows):
            raise InputError(f"{file.rows.path} has no rows")
        file.report()
    problems = [problem for share in shares for problem in share.problems]
    files = [file for file in dict.fromkeys(share.file for share in shares) if not file.pinned.has_begun]
    problems += [problem for file in files for problem in file.rows.unread]
    apply_policy(problems, config.on_bad_row)
    records = Selection(shares, problems)
    if not len(records) and (config.on_bad_row in ("stop", "skip") or not problems):
        raise InputError(
            f"every row of {records.path} is bad" if problems else f"{records.path} leaves no {purpose} rows"
        )
    return records
