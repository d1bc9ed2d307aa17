"""Fills in what a command leaves open, from the run that it resumes or from the model that it loads."""

import dataclasses
import json
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

from tunebook.console import USERS_TEXT
from tunebook.core.errors import InputError, log
from tunebook.core.files import read_versioned
from tunebook.core.model_files import ARGS_FILE
from tunebook.settings.common import RunConfig
from tunebook.settings.language import LoraSettings
from tunebook.settings.marks import Affects, effects_of, flag
from tunebook.sources.export_record import tracked_settings
from tunebook.sources.models import fetch_run_folder
from tunebook.sources.run_files import CHECKPOINT_FILE, Args, list_checkpoints
from tunebook.sources.stored_settings import (
    ROWS_KEY,
    as_trained,
    is_partly_hidden,
    typed_settings,
    with_trained_settings,
)

C = TypeVar("C", bound=RunConfig)


def with_loaded_settings(config: C, verb: str, given: Collection[str]) -> C:
    """The settings that shape the input of the model in --load, such as its prompt and its limits."""
    if not (folder := fetch_run_folder(config)):
        return config
    args, loaded = read_versioned(folder / ARGS_FILE), Path(config.load or "").expanduser()
    step = args.get("steps_done", max(list_checkpoints(folder), default=0))
    if is_checkpoint := (loaded / CHECKPOINT_FILE).is_file():
        step = read_versioned(loaded / CHECKPOINT_FILE).get("step", step)
    args = as_trained(type(config), args, step, folder / ARGS_FILE)
    if verb in ("train", "plan") or (verb == "check" and not config.unlabelled):
        args[ROWS_KEY] = {}  # New training rows may do with any default.

    names = config.affecting(Affects.INHERITED)
    # An adapter has learned to go with its quantised base. A merged model has no such base.
    is_merged = not is_checkpoint and any((folder / place / "config.json").is_file() for place in ("", "export"))
    names += ["quantize"] * (isinstance(config, LoraSettings) and not is_merged)
    return with_trained_settings(config, args, [name for name in names if name not in given], folder / ARGS_FILE)


def with_resumed_settings(config: C, args: Args, given: Collection[str]) -> C:
    """A run goes on with the defaults that it began with. A flag that its command no longer has is taken back."""
    kind, stored = type(config), args["settings"]
    deciding = [name for name in tracked_settings(kind, stored) if Affects.JOB not in effects_of(kind, name)]
    # Runs that do not say which of their settings were defaults keep them all. The rest may have come with --load.
    kept = [name for name in deciding if name in args.get("defaults", deciding) or name == "quantize"]
    names = [name for name in dict.fromkeys([*kept, *config.affecting(Affects.INHERITED)]) if name not in given]
    if hidden := [name for name in names if is_partly_hidden(args, stored.get(name))]:
        raise InputError(f"{config.save} has recorded its {flag(hidden[0])} with a part hidden. Give that flag again")
    values = typed_settings(kind, stored, names, config.path("save") / ARGS_FILE)
    for name, value in values.items():
        if value != getattr(config, name):
            shown = json.dumps(stored[name], ensure_ascii=False)
            log.info("%s stays %s, as this run has recorded it", flag(name), shown, extra=USERS_TEXT)
    return dataclasses.replace(config, **values)
