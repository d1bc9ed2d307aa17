"""What the run in --load, and those before it, have trained on and held out."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tunebook.core.errors import InputError, log
from tunebook.core.files import read_versioned
from tunebook.core.model_files import ARGS_FILE
from tunebook.data.given_splits import given_training
from tunebook.data.holdout import choose_validation
from tunebook.data.overlap import evaluated_inputs, keys_of
from tunebook.data.pinned_rows import PinnedRows
from tunebook.data.reader import Reader
from tunebook.data.seen_rows import SeenRows
from tunebook.data.selection import Selection
from tunebook.settings.common import DataSettings, ModelSettings, RunConfig
from tunebook.sources.export_record import short_name
from tunebook.sources.models import fetch_run_folder, find_run_folder
from tunebook.sources.run_files import DATA_FILE, NAMES_KEY, SEEN_FILE, SPLITS_KEY, read_settings, run_around
from tunebook.sources.stored_settings import typed_settings

T = TypeVar("T")

PATHS = ("data_path", "eval_data_path", "data_dir", "more_data_paths", "more_eval_data_paths")
OTHERS = ("val_ratio", "columns", "ignore_fields", "encoding", "splits", "seed")
GO_ON = "Give evaluation rows that it has not trained on as --eval-data-path, or go on with --allow-overlap"


def recorded_rows(config: DataSettings) -> SeenRows:
    """Each run's record covers the runs before it."""
    run = next(_chain(config), None)
    return SeenRows.read(run / SEEN_FILE) if run and (run / SEEN_FILE).is_file() else SeenRows()


def seen_rows(config: DataSettings, reader: Reader[Any], records: Selection[Any] | None) -> SeenRows:
    """The data of a run without a record is opened again. A job that chooses among `records` stops if that fails.

    Every rank must call this.
    """
    seen = SeenRows()
    for run in _chain(config):
        if (run / SEEN_FILE).is_file():
            return seen | SeenRows.read(run / SEEN_FILE)
        if read_settings(run).get("data_path"):
            seen |= _found_again(run, config, reader, is_needed=records is not None)
        elif records is not None and not config.allow_overlap:
            _require_known_split(run, config, records)
    return seen


def rows_held_out_before(
    config: DataSettings, reader: Reader[T], seen: SeenRows, doing: str = "evaluating on"
) -> Selection[T] | None:
    """From the data of the latest run that still has some. Every rank must call this."""
    for run in _chain(config):
        with suppress(InputError):
            for records in filter(None, reversed(given_training(_config_of(run, config), reader, reader, _lenient()))):
                if (is_held_out := np.isin(evaluated_inputs(records), seen.held_out)).any():
                    log.info("%s the %d row(s) that %s has held out", doing, is_held_out.sum(), run)
                    (found := records.only(np.flatnonzero(is_held_out))).problems = []
                    return found
    return None


def _chain(config: DataSettings) -> Iterator[Path]:
    """The folders with the runs' args.json, the latest first. An export whose run is not around stands for it."""
    folder, met = None, set[Path]()
    with suppress(InputError):  # A resumed run may have outlived what it loaded.
        folder = fetch_run_folder(config) if isinstance(config, ModelSettings) else None
    while folder and (run := run_around(folder) or folder) not in met:
        met.add(run)
        yield run
        loaded = read_versioned(run / ARGS_FILE).get("loaded")
        folder = find_run_folder(loaded) if isinstance(loaded, str) and Path(loaded).is_absolute() else None


def _config_of(run: Path, config: DataSettings) -> DataSettings:
    defaults = {name: getattr(RunConfig, name) for name in (*PATHS, *OTHERS)}
    stored = typed_settings(type(config), read_settings(run), defaults, run / ARGS_FILE)
    earlier = replace(config, **defaults | stored, max_samples=None, on_bad_row="skip")
    earlier.path("data_path")
    return earlier


def _lenient() -> PinnedRows:
    return PinnedRows.of_run({"settings": {}}, {})


def _found_again(run: Path, config: DataSettings, reader: Reader[Any], *, is_needed: bool) -> SeenRows:
    earlier, path = _config_of(run, config), run / DATA_FILE
    pinned = PinnedRows.of_run(read_versioned(run / ARGS_FILE), read_versioned(path) if path.is_file() else {})
    log.info("opening the data of %s, to learn which rows it has held out", run)
    try:
        training, held_out = given_training(earlier, reader, reader, pinned, ratio_is_fallback=True)
        if held_out is None and earlier.val_ratio:
            if pinned.has_new_data:
                raise InputError(f"{training.path} has changed since")
            choose = partial(choose_validation, training, earlier.val_ratio, near_duplicates=False)
            chosen = pinned.validation_rows(training.fingerprint, earlier.val_ratio, choose)
            training, held_out = training.without(chosen), training.only(chosen)
    except InputError as error:
        message = f"which rows {run} has trained on and held out is not known: {error}"
        may_mix = is_needed and (earlier.eval_data_path or earlier.val_ratio or config.val_ratio)
        if may_mix and not (config.eval_data_path or config.allow_overlap):
            raise InputError(f"{message}\n{GO_ON}") from None
        log.warning("%s", message)
        return SeenRows()
    return SeenRows(trained=keys_of(training)) | SeenRows(held_out=keys_of(held_out))


def _require_known_split(export: Path, config: DataSettings, records: Selection[Any]) -> None:
    """An export knows only the names of its files, and which rows --val-ratio has split."""
    args = read_versioned(export / ARGS_FILE)
    names, cause = args.get(NAMES_KEY, {}), f"{export} is an export without its run, so its rows are not known"
    is_same_name = not {short_name(str(path)) for path in config.data_paths}.isdisjoint(names.get("data_path", ()))
    if config.val_ratio and not config.eval_data_path:
        if is_same_name and f"{records.fingerprint} {config.val_ratio}" not in args.get(SPLITS_KEY, ()):
            raise InputError(f"{cause}, and --val-ratio would split {records.path} anew. {GO_ON}")
    elif not config.eval_data_path and ("eval_data_path" in names or read_settings(export).get("val_ratio")):
        raise InputError(f"{cause}. Give that run's --eval-data-path or --val-ratio")
