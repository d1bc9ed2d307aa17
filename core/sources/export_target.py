"""What the `export` verb shares between recipes: what to read, and where it may write."""

from pathlib import Path
from typing import Any

from tunebook.core.console import without_secrets
from tunebook.core.errors import InputError
from tunebook.core.settings import ModelSettings
from tunebook.core.sources.models import Source, find_run_folder, find_source
from tunebook.core.sources.run_files import (
    ARGS_FILE,
    CHECKPOINT_FILE,
    FORMAT_VERSION,
    UNFINISHED,
    list_checkpoints,
    read_versioned,
)


def plan_export(config: ModelSettings, default_name: str) -> tuple[Source, Path, dict[str, Any]]:
    """The source, the destination, and the args.json to put there.

    `--load RUN --save DIR` writes DIR. Given a run alone, by either flag, the destination is RUN/`default_name`.
    """
    name = config.load or (config.save and str(config.save))
    if not name:
        raise InputError("export needs --load: a run's folder, or one of its checkpoints")
    source, run = find_source(name, any_base=config.allow_other_base, revision=config.revision), find_run_folder(name)
    saves_elsewhere = config.load and config.save and config.save.resolve() != Path(name).resolve()
    if config.save and saves_elsewhere:
        destination = config.save
    elif run == Path(name).absolute() and run and not _has_weights(run):
        destination = run / default_name
    else:
        raise InputError(f"{name} is not a run's folder, so export needs a --save of its own")

    if destination.exists() and (
        destination.is_file() or any(not path.match(".*.partial") for path in destination.iterdir())
    ):
        earlier = read_versioned(destination / ARGS_FILE) if (destination / ARGS_FILE).is_file() else {}
        if not (earlier.get("settings") and (UNFINISHED in earlier or _has_weights(destination))):
            raise InputError(f"--save {destination} is neither empty nor an earlier export; name another folder")
    if (
        config.save
        and saves_elsewhere
        and destination.resolve() in (path.resolve() for path in (source.folder, *source.overlays))
    ):
        raise InputError(f"--save {destination} would replace the weights that it is made from; name another folder")

    args = read_versioned(run / ARGS_FILE) if run else {}
    if not args.get("settings"):
        args = {"format_version": FORMAT_VERSION, "settings": {"load": without_secrets(source.name)}}
    # An export that someone asked for is what `--load RUN` means, until the run trains on.
    steps = {"steps_done": max(list_checkpoints(run), default=0) if run else 0}
    top = (source.folder, *source.overlays)[-1]
    for name, key in ((ARGS_FILE, "exported_step"), (CHECKPOINT_FILE, "step")):
        if run and (top / name).is_file() and key in (described := read_versioned(top / name)):
            steps["exported_step"] = described[key]
    return source, destination, steps | args


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("*.onnx"))
