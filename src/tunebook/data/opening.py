"""From the flags to records: finds the files, honours their splits, and says what it has found."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tunebook.core.errors import InputError, first_few, log
from tunebook.data.bad_rows import apply_policy
from tunebook.data.fields import Naming
from tunebook.data.formats.compressed import plain_name, unpacked
from tunebook.data.formats.hub import data_set_parts
from tunebook.data.holdout import choose_validation
from tunebook.data.images import files_under, is_image
from tunebook.data.pinned_rows import PinnedRows
from tunebook.data.reader import Reader
from tunebook.data.rows import Rows, Unlabelled, open_rows
from tunebook.data.selection import File, Selection, Share
from tunebook.data.splits import TEST, TRAIN, VALIDATION, Part, find_parts, split_of
from tunebook.settings.common import DataSettings

T = TypeVar("T")

NamedParts = list[tuple[str, Part]]  # each with its source's name
BySplit = dict[str | None, list[Share[T]]]


def open_training(
    config: DataSettings,
    reader: Reader[T],
    eval_reader: Reader[T] | None = None,
    *,
    ratio_is_fallback: bool = False,
    for_split: bool = False,
    pinned: PinnedRows | None = None,
) -> tuple[Selection[T], Selection[T] | None]:
    """The training records, and the evaluation's: given, split off, or found beside them. Every rank must call this.

    With `ratio_is_fallback`, --val-ratio counts only where there is no other evaluation data. `for_split` finds the
    classes and groups of the training records in any case, for a caller's own `choose_validation`. A trainer passes its
    `run.pinned_rows`, so that a resumed run has the same rows in the same places.
    """
    config.path("data_path")
    pinned = pinned or PinnedRows()
    if config.val_ratio and config.eval_data_path and not ratio_is_fallback:
        raise InputError("give --eval-data-path or --val-ratio, not both")
    parts, eval_reader = _without_unsplit(_find(config.data_paths, reader)), eval_reader or reader
    is_held_out = [part.split in (VALIDATION, TEST) for _, part in parts]
    if all(is_held_out) and len(config.data_paths) == 1 and split_of(config.data_paths[0].name):
        log.warning("%s is named like evaluation data, and is trained on as asked", config.data_path)
        parts, is_held_out = [(name, Part(part.path)) for name, part in parts], [False] * len(parts)
    beside = [entry for entry, held in zip(parts, is_held_out, strict=True) if held]
    for_split |= bool(config.val_ratio) and not config.eval_data_path and not (ratio_is_fallback and beside)

    found = _open([entry for entry in parts if entry not in beside], reader, config, pinned, for_split=for_split)
    _warn_of_other_splits(found, {None, TRAIN, VALIDATION, TEST})
    if not (shares := found.get(None, []) + found.get(TRAIN, [])):
        raise InputError(f"{first_few([*map(str, config.data_paths)])} holds no training rows, only other splits")
    if len(config.data_paths) > 1:  # in the order given, which is that of --data-weights
        shares.sort(key=lambda share: [name for name, _ in parts].index(share.file.source))
    training, held_out = _select(shares, config, "training"), None

    if config.eval_data_path:
        held_out = open_evaluation(config, eval_reader, pinned=pinned)
    elif ratio_is_fallback or not config.val_ratio:
        held_out = _found_held_out(found, beside, eval_reader, config, pinned)
    if held_out is None and config.val_ratio:
        if not for_split:  # What lay beside it had no labels.
            files = [File(s.file.rows, s.file.source, reader, config, pinned, for_split=True) for s in shares]
            training = Selection([replace(s, file=f) for s, f in zip(shares, files, strict=True)], training.problems)
        training, held_out = _split_off(training, config)
    return _at_most(training, config), held_out and _at_most(held_out, config)


def open_evaluation(config: DataSettings, reader: Reader[T], *, pinned: PinnedRows | None = None) -> Selection[T]:
    """--eval-data-path. Of a source that has splits it takes the validation split, or else the test split."""
    config.path("eval_data_path")
    shares, pinned = [], pinned or PinnedRows()
    for name, parts in _by_source(_find(config.eval_data_paths, reader)).items():
        wanted = next((each for each in (VALIDATION, TEST) if any(part.split == each for part in parts)), None)
        found = _open([(name, part) for part in parts if not wanted or part.split == wanted], reader, config, pinned)
        wanted = next((each for each in (VALIDATION, TEST) if each in found), None)
        _warn_of_other_splits(found, {wanted, TRAIN, TEST} if wanted else found.keys())
        shares += found[wanted] if wanted else [share for each in found.values() for share in each]
    return _at_most(_select(shares, config, "evaluation"), config)


def open_inputs(config: DataSettings, reader: Reader[T], rows: Rows | None = None) -> Selection[T]:
    """For `predict`: `rows`, or every row of --data-path in its order, whatever its split."""
    if rows is None:
        config.path("data_path")
        named = [(name, _rows(part.path, reader, config)) for name, part in _find(config.data_paths, reader)]
    else:
        named = [(rows.path.stem, rows)]
    files = [File(own, name, reader, config, PinnedRows()) for name, own in named]
    return _at_most(_select([Share(file, np.arange(len(file.rows))) for file in files], config, "input"), config)


def _find(paths: Sequence[Path], reader: Reader[Any]) -> NamedParts:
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


def _without_unsplit(parts: NamedParts) -> NamedParts:
    """An `all.jsonl` beside `train.jsonl` and `test.jsonl` would bring the test rows back."""
    splits = {name: {part.split for part in own} for name, own in _by_source(parts).items()}
    unsplit = [(name, part) for name, part in parts if not part.split and {TRAIN} < splits[name] - {None}]
    if unsplit:
        names = first_few([str(part.path) for _, part in unsplit])
        log.warning("these lie beside named splits and belong to none, so they are not read: %s", names)
    return [entry for entry in parts if entry not in unsplit]


def _source_names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    ends = [[*path.absolute().parts[1:-1], Path(plain_name(path)).stem or path.absolute().name] for path in paths]
    for length in range(1, max(map(len, ends)) + 1):
        if len(set(names := ["-".join(end[-length:]) for end in ends])) == len(paths):
            return names
    return [f"{path.name}-{number}" for number, path in enumerate(paths, start=1)]


def _by_source(parts: NamedParts) -> dict[str, list[Part]]:
    return {name: [part for own, part in parts if own == name] for name, _ in parts}


def _rows(path: Path, reader: Reader[Any], config: DataSettings) -> Rows:
    content = unpacked(path) if path.is_file() else path
    rows = reader.open(content)
    if rows is not None and content != path:
        rows.path, rows.folder = path, None
    if rows is None:
        rows = open_rows(path, [*reader.columns, *Naming.of(config).renamed], encoding=config.encoding)
    if path.stem == "metadata" and (images := sum(map(is_image, files_under(path.parent)))) > len(rows):
        log.warning("%s has %d rows for %d images; those that it does not list are left out", path, len(rows), images)
    return rows


def _open(
    parts: NamedParts, reader: Reader[T], config: DataSettings, pinned: PinnedRows, *, for_split: bool = False
) -> BySplit[T]:
    """A split that a row names wins over that of its file."""
    found: BySplit[T] = {}
    for name, part in parts:
        file = File(
            pinned.as_first_listed(_rows(part.path, reader, config)), name, reader, config, pinned, for_split=for_split
        )
        splits = {split: np.sort(rows) for split, rows in file.survey.splits.items()}
        rest = np.delete(np.arange(len(file.rows)), np.concatenate([np.zeros(0, int), *splits.values()]))
        default = TRAIN if part.split is None and TRAIN in splits else part.split
        if len(rest) or not splits:
            splits[default] = np.sort(np.concatenate([splits.get(default, rest[:0]), rest]))  # type: ignore[index, arg-type]
        for split, rows in splits.items():
            found.setdefault(split, []).append(Share(file, rows))
        sizes = ", ".join(f"{len(rows)} {split or 'without a split'}" for split, rows in splits.items())
        log.info("%s: %s, %d row(s)%s", part.path, file.rows.form, len(file.rows), f": {sizes}" * any(splits))
    return found


def _warn_of_other_splits(found: BySplit[Any], expected: Any) -> None:
    for split in found.keys() - set(expected):
        count = sum(len(share.rows) for share in found[split])
        log.warning("%d row(s) of the split %r are not used. --ignore-fields split takes all rows", count, split)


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
                opened = _open(parts, reader, config, pinned)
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
    return _select(shares, config, "evaluation") if shares else None


def _select(shares: list[Share[T]], config: DataSettings, purpose: str) -> Selection[T]:
    for file in dict.fromkeys(share.file for share in shares):
        if not len(file.rows):
            raise InputError(f"{file.rows.path} has no rows")
        file.report()
    problems = [problem for share in shares for problem in share.problems]
    apply_policy(problems, config.on_bad_row)
    records = Selection(shares, problems)
    if not len(records) and (config.on_bad_row in ("stop", "skip") or not problems):
        raise InputError(
            f"every row of {records.path} is bad" if problems else f"{records.path} leaves no {purpose} rows"
        )
    return records


def _split_off(records: Selection[T], config: DataSettings) -> tuple[Selection[T], Selection[T] | None]:
    choose = partial(choose_validation, records, config.val_ratio)
    chosen = records.pinned.validation_rows(records.fingerprint, config.val_ratio, choose, records.where)
    if not chosen:
        log.warning("--val-ratio splits off nothing: the rows are too few, or all share an image or a passage")
        return records, None
    log.info("--val-ratio %g splits off %d of %d rows", config.val_ratio, len(chosen), len(records))
    held_out = records.only(chosen)
    held_out.problems = []
    return records.only(np.delete(np.arange(len(records)), chosen)), held_out


def _at_most(records: Selection[T], config: DataSettings) -> Selection[T]:
    """The same rows under any seed."""
    if not config.max_samples or len(records) <= config.max_samples:
        return records
    log.info("--max-samples takes %d of %d rows", config.max_samples, len(records))
    return records.only(np.random.RandomState(0).permutation(len(records))[: config.max_samples])
