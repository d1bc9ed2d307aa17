"""What the `export` verb shares between recipes: what to read, and where it may write."""

import operator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError
from tunebook.core.files import read_versioned, require_inside
from tunebook.core.model_files import ARGS_FILE, TEMPLATES_FOLDER, UNFINISHED
from tunebook.settings.common import ModelSettings
from tunebook.settings.marks import Affects, flag
from tunebook.sources.export_record import export_record, short_name
from tunebook.sources.models import SCALE_KEYS, Source, find_run_folder, find_source
from tunebook.sources.run_files import CHECKPOINT_FILE, NAMES_KEY, SPLITS_KEY, list_checkpoints


def plan_export(config: ModelSettings, default_name: str) -> tuple[Source, Path, dict[str, Any]]:
    """The source, the destination, and the args.json to put there.

    `--load RUN --save DIR` writes DIR. Given a run alone, by either flag, the destination is RUN/`default_name`.
    """
    averaged = [*filter(None, [config.load]), *given] if (given := getattr(config, "average", ())) else []
    if averaged and (len(averaged) < 2 or not config.save):
        raise InputError("--average takes two or more runs or checkpoints, and a --save for their mean")
    name = averaged[0] if averaged else config.load or (config.save and str(config.save))
    if not name:
        raise InputError("export needs --load: a run's folder, or one of its checkpoints")
    source = find_source(name, any_base=config.allow_other_base, revision=config.revision)
    run = find_run_folder(name) or source.run_folder
    others = [find_source(each, any_base=config.allow_other_base, revision=config.revision) for each in averaged[1:]]
    saves_elsewhere = averaged or (config.load and config.save and config.save.resolve() != Path(name).resolve())
    if config.save and saves_elsewhere:
        destination = config.save
    elif run == Path(name).absolute() and run and not _has_weights(run):
        destination = run / default_name
        require_inside(run, destination)
    else:
        raise InputError(f"{name} is not a run's folder, so export needs a --save of its own")
    require_inside(destination, destination / TEMPLATES_FOLDER)

    if destination.exists() and (
        destination.is_file() or any(not path.match(".*.partial") for path in destination.iterdir())
    ):
        earlier = read_versioned(destination / ARGS_FILE) if (destination / ARGS_FILE).is_file() else {}
        if not ("settings" in earlier and (UNFINISHED in earlier or _has_weights(destination))):
            raise InputError(f"--save {destination} is neither empty nor an earlier export; name another folder")
    if (
        config.save
        and saves_elsewhere
        and destination.resolve()
        in (path.resolve() for each in (source, *others) for path in (each.folder, *each.overlays))
    ):
        raise InputError(f"--save {destination} would replace the weights that it is made from; name another folder")

    args = _record(type(config), source, run)
    for other in others:
        own = _record(type(config), other, find_run_folder(other.name) or other.run_folder)
        _require_alike(type(config), source, args, other, own["settings"])
        _add_record(type(config), args, own)
    if others:
        args.pop("exported_step", None)
        args[NAMES_KEY]["average"] = [short_name(each.name) for each in (source, *others)]
    return replace(source, others=tuple(others)), destination, args


def _require_alike(
    config_type: type[ModelSettings], first: Source, args: dict[str, Any], other: Source, own: dict[str, Any]
) -> None:
    differing = [
        flag(name) for name in config_type.affecting(Affects.INPUT) if own.get(name) != args["settings"].get(name)
    ]
    if first.tuning or other.tuning:
        scales = ([(each.tuning or {}).get(key) or None for key in SCALE_KEYS] for each in (first, other))
        differing += ["their adapters' rank or scale"] * operator.ne(*scales)
        bases = (each.without_adapters().fingerprint() for each in (first, other))
        differing += ["their base model"] * operator.ne(*bases)
    if differing:
        raise InputError(
            f"{first.name} and {other.name} cannot be averaged, since they differ in {', '.join(differing)}"
        )


def _add_record(config_type: type[ModelSettings], args: dict[str, Any], other: dict[str, Any]) -> None:
    """A mean has seen the files of all its members, and has only the settings and splits that they share."""
    for key, names in other[NAMES_KEY].items():
        args[NAMES_KEY][key] = [*dict.fromkeys([*args[NAMES_KEY].get(key, ()), *names])]
    args[SPLITS_KEY] = [split for split in args.get(SPLITS_KEY, ()) if split in other.get(SPLITS_KEY, ())]
    for name in {*config_type.affecting(Affects.WEIGHTS)} - {
        *config_type.affecting(Affects.INHERITED | Affects.SCORES)
    }:
        if args["settings"].get(name) != other["settings"].get(name):
            args["settings"][name] = None


def _record(config_type: type[ModelSettings], source: Source, run: Path | None) -> dict[str, Any]:
    args = read_versioned(run / ARGS_FILE) if run else {}
    if "settings" not in args:
        args = {"settings": {}, "loaded": source.name}
    # An export that someone asked for is what `--load RUN` means, until the run trains on.
    steps = {"steps_done": max(list_checkpoints(run), default=0) if run else 0}
    top = (source.folder, *source.overlays)[-1]
    for name, key in ((ARGS_FILE, "exported_step"), (CHECKPOINT_FILE, "step")):
        if run and (top / name).is_file() and key in (described := read_versioned(top / name)):
            steps["exported_step"] = described[key]
    args = steps | args
    if source.tuning and "identity" in args and "adapted_fingerprint" not in args:  # Early runs recorded none.
        args["adapted_fingerprint"] = source.without_adapters().fingerprint()
    trained = args["exported_step"] if (top / CHECKPOINT_FILE).is_file() and run else args["steps_done"]
    return export_record(config_type, args, trained)


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("*.onnx"))
