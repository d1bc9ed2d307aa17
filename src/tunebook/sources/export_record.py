"""What of a run's args.json may leave the machine, in an export or to a tracker. It names no path and no URL."""

import re
import typing
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from tunebook.console import without_secrets
from tunebook.core.files import FORMAT_VERSION
from tunebook.core.model_files import ARGS_FILE
from tunebook.settings.common import ModelSettings
from tunebook.settings.marks import PRIVATE, Affects, marks_of, uses
from tunebook.sources.hubs import MODELSCOPE
from tunebook.sources.run_files import NAMES_KEY, SPLITS_KEY, Args
from tunebook.sources.stored_settings import ROWS_KEY, as_trained

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
PUBLIC_KEYS = (
    *("recipe", "identity", "versions", "world_size", "total_steps", "steps_done", "exported_step", "eval_set"),
    *("loaded_revision", "hub_commit", "adapted_fingerprint", "own_processor", NAMES_KEY, ROWS_KEY, SPLITS_KEY),
)
UNNAMED_PATHS = ("config", "save", "data_dir")


def tracked_settings(config_type: type[ModelSettings], settings: Mapping[str, Any]) -> Args:
    """Numbers, switches, choices and patterns. Free text can hold anything."""
    kinds = typing.get_type_hints(config_type)
    return {
        name: value
        for name, value in settings.items()
        if name in kinds
        and uses(config_type, "train", name)
        and not _holds_paths(kinds[name])
        and PRIVATE not in marks_of(config_type, name)
        and (kinds[name] not in (str, str | None) or name == "export_best")
    }


def export_record(config_type: type[ModelSettings], args: Args, step: int) -> Args:
    """The args.json of an export that was trained up to `step`. Of the free text, it has what the model is run with."""
    args = as_trained(config_type, args, step, ARGS_FILE)
    settings = args["settings"]
    public = {*tracked_settings(config_type, settings), *config_type.affecting(Affects.INHERITED), "left_to_data"}
    changes = [
        {"from_step": change["from_step"], "settings": own}
        for change in args["changes"]
        if (own := {name: both for name, both in change["settings"].items() if name in public})
    ]
    record = {"format_version": FORMAT_VERSION, "recipe": config_type.recipe_name()}
    record |= {key: args[key] for key in PUBLIC_KEYS if key in args}
    record |= {"settings": {name: settings[name] for name in settings if name in public}, "changes": changes}

    names = {**args.get(NAMES_KEY, {}), **_file_names(config_type, settings)}
    base = str(args.get("loaded") or settings.get("load") or "")
    # Early runs recorded --load as it was typed, where a relative path looks like a hub id.
    is_resolved = "loaded" in args or "identity" not in args or base in config_type.USUAL_CHECKPOINTS
    if is_resolved and HUB_ID.fullmatch(base.removeprefix(MODELSCOPE)):
        record["loaded"] = base
    elif base:
        names["load"] = [short_name(base)]
    return record | {NAMES_KEY: names} | ({"own_processor": True} if settings.get("processor_path") else {})


def _holds_paths(kind: Any) -> bool:
    return kind is Path or any(map(_holds_paths, typing.get_args(kind)))


def _file_names(config_type: type[ModelSettings], settings: Mapping[str, Any]) -> dict[str, list[str]]:
    """Of the files that training read, without their folders."""
    names = {}
    for name, kind in typing.get_type_hints(config_type).items():
        is_read = settings.get(name) and _holds_paths(kind) and uses(config_type, "train", name)
        if is_read and name not in UNNAMED_PATHS:
            paths = settings[name] if isinstance(settings[name], list) else [settings[name]]
            names[name] = [short_name(str(path)) for path in [*paths, *settings.get(f"more_{name}s", ())]]
    return names


def short_name(place: str) -> str:
    """The last part of a path or a URL. A run's export or checkpoint comes with the run's name."""
    if place.startswith("hf://"):
        return place
    path = urlsplit(without_secrets(place)).path if "://" in place else place
    inside_run = re.search(r"[^/]+/(export|merged|checkpoints/step-\d+)$", path)
    return inside_run[0] if inside_run else PurePosixPath(path).name
