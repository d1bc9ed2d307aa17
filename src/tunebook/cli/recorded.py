"""Fills in what a command leaves open, from the run that it resumes or from the model that it loads."""

import dataclasses
import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tunebook.console import USERS_TEXT
from tunebook.core.errors import InputError, log
from tunebook.core.files import read_versioned
from tunebook.core.model_files import ARGS_FILE
from tunebook.settings.common import RunConfig
from tunebook.settings.language import LoraSettings
from tunebook.settings.marks import Affects, effects_of, flag
from tunebook.sources.export_record import tracked_settings
from tunebook.sources.models import TINY, fetch_run_folder, find_source
from tunebook.sources.run_files import CHECKPOINT_FILE, Args, list_checkpoints
from tunebook.sources.stored_settings import (
    ROWS_KEY,
    as_trained,
    is_partly_hidden,
    typed_settings,
    with_later_settings,
    with_trained_settings,
)

C = TypeVar("C", bound=RunConfig)


def with_loaded_settings(config: C, verb: str, given: Collection[str]) -> C:
    """The settings that shape the input of the model in --load, such as its prompt and its limits."""
    is_training = verb in ("train", "plan") or (verb == "check" and not config.unlabelled)
    config = _with_open_defaults(config, given, trains=verb == "train")
    if not (folder := fetch_run_folder(config)):
        return config
    args, loaded = read_versioned(folder / ARGS_FILE), Path(config.load or "").expanduser()
    step = args.get("steps_done", max(list_checkpoints(folder), default=0))
    if is_checkpoint := (loaded / CHECKPOINT_FILE).is_file():
        step = read_versioned(loaded / CHECKPOINT_FILE).get("step", step)
    left = _left_to_data(config, args, folder / ARGS_FILE)
    args = as_trained(type(config), with_later_settings(type(config), args), step, folder / ARGS_FILE)
    config, names = dataclasses.replace(config, left_to_data=left), config.affecting(Affects.INHERITED)
    if is_training and (config.data_path or verb != "check"):  # New rows decide anew, and may do with any default.
        args[ROWS_KEY], names = {}, [name for name in names if name not in left]
    elif is_training:
        args[ROWS_KEY] = {}

    # An adapter has learned to go with its quantised base. A merged model has no such base.
    is_merged = not is_checkpoint and any((folder / place / "config.json").is_file() for place in ("", "export"))
    names += ["quantize"] * (isinstance(config, LoraSettings) and not is_merged)
    return with_trained_settings(config, args, [name for name in names if name not in given], folder / ARGS_FILE)


def _with_open_defaults(config: C, given: Collection[str], *, trains: bool) -> C:
    left = tuple(name for name in config.from_data() if name not in given)
    config = dataclasses.replace(config, left_to_data=left)
    if trains and isinstance(config, LoraSettings) and "lr" not in given and _trains_adapters(config):
        config = dataclasses.replace(config, lr=config.LORA_LR)
    return config.with_method_defaults(given)


def _trains_adapters(config: Any) -> bool:
    """A loaded adapter goes on training."""
    if config.lora_rank or config.load in (None, TINY, *config.USUAL_CHECKPOINTS):
        return bool(config.lora_rank)
    with suppress(InputError):  # Loading it says what is wrong.
        return find_source(config.load, weights=False, any_base=True, revision=config.revision).tuning is not None
    return False


def _left_to_data(config: RunConfig, args: Args, place: object) -> tuple[str, ...]:
    """What a flag gave to the loaded run holds. Of an early run, only a value that was not its default shows that."""
    stored = args["settings"] if isinstance(args.get("settings"), dict) else {}
    if recorded := typed_settings(type(config), stored, ["left_to_data"], place):
        return tuple(name for name in config.left_to_data if name in recorded["left_to_data"])
    chosen = [name for name, value in stored.items() if value is not None and value is not True]
    return tuple(
        name for name in config.left_to_data if name not in chosen or stored[name] == getattr(type(config), name)
    )


def with_resumed_settings(config: C, args: Args, given: Collection[str]) -> C:
    """A run goes on with the defaults that it began with. A flag that its command no longer has is taken back."""
    config, args = _with_open_defaults(config, given, trains=True), with_later_settings(type(config), args)
    kind, stored = type(config), args["settings"]
    config = dataclasses.replace(config, left_to_data=_left_to_data(config, args, config.path("save") / ARGS_FILE))
    given = {*given, *config.left_to_data}  # The same data decides them again.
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
