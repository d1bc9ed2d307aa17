"""The rows that an earlier run was evaluated on."""

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from tunebook.core.errors import InputError, log
from tunebook.core.files import read_versioned
from tunebook.core.model_files import ARGS_FILE
from tunebook.data.opening import open_evaluation, open_training
from tunebook.data.reader import Reader
from tunebook.data.selection import Selection
from tunebook.settings.common import DataSettings, RunConfig
from tunebook.sources.models import fetch_run_folder
from tunebook.sources.run_files import NAMES_KEY, read_settings, run_around
from tunebook.sources.stored_settings import typed_settings
from tunebook.training.previous_run import PreviousRun

T = TypeVar("T")

PATHS = ("data_path", "eval_data_path", "data_dir", "more_data_paths", "more_eval_data_paths")
OTHERS = ("val_ratio", "columns", "ignore_fields", "encoding", "seed")


def held_out_by_loaded_run(config: RunConfig, reader: Reader[T]) -> Selection[T] | None:
    """Opens its data as that run did. Every rank must call this."""
    if not (loaded := fetch_run_folder(config)):
        return None
    folder = run_around(loaded) or loaded
    settings = read_settings(folder)
    if not settings.get("data_path"):
        _require_held_out_flags(loaded, config)
        return None
    defaults = {name: getattr(RunConfig, name) for name in (*PATHS, *OTHERS)}
    stored = typed_settings(type(config), settings, defaults, folder / ARGS_FILE)
    earlier = replace(config, **defaults | stored, max_samples=None, on_bad_row="skip")
    log.info("looking for the evaluation data of %s, to leave it out", folder)
    try:
        pinned = PreviousRun(folder, None).pinned_rows
        if earlier.eval_data_path:
            return open_evaluation(earlier, reader, pinned=pinned)
        return open_training(earlier, reader, pinned=pinned)[1]
    except InputError as error:
        message = f"the data of {folder} cannot be opened, so its evaluation rows are not known: {error}"
        if (earlier.eval_data_path or earlier.val_ratio) and not (config.eval_data_path or config.val_ratio):
            raise InputError(f"{message}\nGive that run's --eval-data-path or --val-ratio") from None
        log.warning("%s", message)
        return None


def _require_held_out_flags(export: Path, config: DataSettings) -> None:
    """An export does not say where its data is."""
    names = read_versioned(export / ARGS_FILE).get(NAMES_KEY, {})
    was_evaluated = "eval_data_path" in names or read_settings(export).get("val_ratio")
    if was_evaluated and not (config.eval_data_path or config.val_ratio):
        raise InputError(
            f"{export} is an export without its run, so its evaluation rows are not known. "
            "Give that run's --eval-data-path or --val-ratio"
        )
