"""What the `export` verb shares between recipes: what to read, and where it may write."""

from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError
from tunebook.core.files import read_versioned, require_inside
from tunebook.core.model_files import ARGS_FILE, TEMPLATES_FOLDER, UNFINISHED
from tunebook.settings.common import ModelSettings
from tunebook.sources.export_record import export_record
from tunebook.sources.models import Source, find_run_folder, find_source
from tunebook.sources.run_files import CHECKPOINT_FILE, list_checkpoints


def plan_export(config: ModelSettings, default_name: str) -> tuple[Source, Path, dict[str, Any]]:
    """The source, the destination, and the args.json to put there.

    `--load RUN --save DIR` writes DIR. Given a run alone, by either flag, the destination is RUN/`default_name`.
    """
    name = config.load or (config.save and str(config.save))
    if not name:
        raise InputError("export needs --load: a run's folder, or one of its checkpoints")
    source = find_source(name, any_base=config.allow_other_base, revision=config.revision)
    run = find_run_folder(name) or source.run_folder
    saves_elsewhere = config.load and config.save and config.save.resolve() != Path(name).resolve()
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
        and destination.resolve() in (path.resolve() for path in (source.folder, *source.overlays))
    ):
        raise InputError(f"--save {destination} would replace the weights that it is made from; name another folder")

    return source, destination, _record(type(config), source, run)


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
