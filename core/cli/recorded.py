"""Fills in what a command leaves open, from the run that it resumes or from the model that it loads."""

import dataclasses
import json
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

from tunebook.core.console import USERS_TEXT, log
from tunebook.core.errors import InputError
from tunebook.core.language_settings import MeshSettings
from tunebook.core.settings import RunConfig, SavingSettings, flag
from tunebook.core.sources.export_record import tracked_settings
from tunebook.core.sources.models import fetch_run_folder
from tunebook.core.sources.run_files import ARGS_FILE, CHECKPOINT_FILE, Args, list_checkpoints, read_versioned
from tunebook.core.sources.stored_settings import (
    ROWS_KEY,
    as_trained,
    is_partly_hidden,
    typed_settings,
    with_trained_settings,
)
from tunebook.core.verbs import group_of

C = TypeVar("C", bound=RunConfig)

# These suit the machine or the moment, and do not decide what a run learns. So each command sets them anew.
PER_JOB_GROUPS = (SavingSettings.GROUP, MeshSettings.GROUP)
PER_JOB = (
    *("dtype", "attn_impl", "fused_ops", "recompute", "cache_vision", "cache_gib", "num_workers", "balance"),
    *("micro_batch_size", "micro_batch_tokens", "eval_batch_size", "eval_batch_tokens", "allow_other_base", "merge"),
)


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

    names = [*config.INHERITED]
    # An adapter has learned to go with its quantised base. A merged model has no such base.
    is_merged = not is_checkpoint and any((folder / place / "config.json").is_file() for place in ("", "export"))
    names += ["quantize"] * (hasattr(config, "quantize") and not is_merged)
    return with_trained_settings(config, args, [name for name in names if name not in given], folder / ARGS_FILE)


def with_resumed_settings(config: C, args: Args, given: Collection[str]) -> C:
    """A run goes on with the defaults that it began with. A flag that its command no longer has is taken back."""
    kind, stored = type(config), args["settings"]
    deciding = [
        name
        for name in tracked_settings(kind, stored)
        if name not in PER_JOB and group_of(kind, name) not in PER_JOB_GROUPS
    ]
    # Runs that do not say which of their settings were defaults keep them all. The rest may have come with --load.
    kept = [name for name in deciding if name in args.get("defaults", deciding) or name == "quantize"]
    names = [name for name in dict.fromkeys([*kept, *config.INHERITED]) if name not in given]
    if hidden := [name for name in names if is_partly_hidden(args, stored.get(name))]:
        raise InputError(f"{config.save} has recorded its {flag(hidden[0])} with a part hidden. Give that flag again")
    values = typed_settings(kind, stored, names, config.path("save") / ARGS_FILE)
    for name, value in values.items():
        if value != getattr(config, name):
            shown = json.dumps(stored[name], ensure_ascii=False)
            log.info("%s stays %s, as this run has recorded it", flag(name), shown, extra=USERS_TEXT)
    return dataclasses.replace(config, **values)
