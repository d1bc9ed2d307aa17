"""What `--load` names: a Hugging Face folder, and the tuned weights that go on top of it."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunebook.core.config import RunConfig
from tunebook.core.console import log
from tunebook.core.errors import InputError
from tunebook.core.files import digest, file_digest, read_json, sampled_digest, write_once
from tunebook.core.storage.inputs import fetch
from tunebook.core.storage.remote import is_url

TINY = "tiny"
FORMAT_VERSION = 1

ARGS_FILE = "args.json"
CHECKPOINT_FILE = "checkpoint.json"
TINY_FOLDER = "tiny-base"
BASE_KEY = "base_model_name_or_path"
# The two forms of "tuned weights alone": the file that describes them, and the file that holds them.
PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")
TUNED_FILES = ("tuning.json", "tuned.safetensors")

HUB_SIDE_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.py", "LICENSE*"]


@dataclass(frozen=True)
class Source:
    name: str  # a hub id or an absolute path that resolves to this source again
    folder: Path  # the base model
    overlays: tuple[Path, ...] = ()  # checkpoints and adapters, applied in order
    tuning: dict[str, Any] | None = None  # how the overlays' added layers are built, if they have any

    def fingerprint(self) -> str:
        files = [self.folder] if self.folder.is_file() else []
        for folder in (self.folder, *self.overlays):
            files += sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")])
        descriptions = [self.folder / "config.json", *(overlay / CHECKPOINT_FILE for overlay in self.overlays)]
        return digest([*map(sampled_digest, files)], [file_digest(path) for path in descriptions if path.is_file()])


def resolve_source(
    config: RunConfig, write_tiny: Callable[[Path], None], run_folder: Path | None = None, *, weights: bool = True
) -> Source:
    """Finds or downloads `config.load`, without its weights if they are not needed.

    The tiny model is written into the run, so that the run's adapters keep their base.
    """
    if config.load is None:
        usual = " or ".join(config.USUAL_CHECKPOINTS)
        raise InputError(f"--load is needed: usually {usual}, or `tiny` for a small random model")
    if config.load != TINY:
        return find_source(config.load, weights=weights)
    if run_folder is None:
        scratch = tempfile.TemporaryDirectory(prefix="tunebook-")
        _scratch_folders.append(scratch)
        run_folder = Path(scratch.name)
    folder = (run_folder / TINY_FOLDER).absolute()
    write_once(folder, write_tiny)
    return Source(str(folder), folder)


# Kept alive, and so on disk, until the process ends.
_scratch_folders: list[tempfile.TemporaryDirectory[str]] = []


def find_source(name: str, *, weights: bool = True) -> Source:
    """Resolves a model folder, an archive, an adapter, a checkpoint, a run folder or a hub id."""
    path = local_or_downloaded(name, weights=weights)
    if Path(name).expanduser().exists():
        name = str(path)
    if (path / CHECKPOINT_FILE).is_file():
        manifest = read_versioned(path / CHECKPOINT_FILE)
        return _on_top_of(manifest["base"], path, name, manifest["tuning"], weights)
    for description, _ in (PEFT_FILES, TUNED_FILES):
        if (path / description).is_file() and not (path / "config.json").is_file():
            tuning = read_versioned(path / description)
            return _on_top_of(tuning.get(BASE_KEY), path, name, tuning, weights)
    if (path / ARGS_FILE).is_file() and not (path / "config.json").is_file():
        return find_source(str(_latest_weights(path)), weights=weights)
    return Source(name, path)


def _on_top_of(base: str | None, overlay: Path, name: str, tuning: dict[str, Any] | None, weights: bool) -> Source:
    if base and Path(base).name == TINY_FOLDER:
        # The run may have moved, and its tiny base with it.
        nearby = (folder / TINY_FOLDER for folder in overlay.parents[:2])
        base = next((str(folder) for folder in nearby if folder.is_dir()), base)
    if not base or (Path(base).is_absolute() and not Path(base).exists()):
        raise InputError(f"{overlay} was tuned from {base}, which is not there. Its .json file records that path")
    below = find_source(base, weights=weights)
    if tuning:
        # A new adapter's base is the model below it, however many times the adapter was continued.
        tuning = tuning | {BASE_KEY: below.tuning[BASE_KEY] if below.tuning else below.name}
    return replace(below, name=name, overlays=(*below.overlays, overlay), tuning=tuning)


def _latest_weights(run: Path) -> Path:
    """A run's export, unless training has gone on since; then its newest checkpoint."""
    checkpoints = list_checkpoints(run)
    export = run / "export"
    if export.is_dir():
        exported_after = read_versioned(export / ARGS_FILE).get("steps_done", 0)
        if not checkpoints or exported_after >= max(checkpoints):
            return export
    if not checkpoints:
        raise InputError(f"the run {run} has neither an export nor a checkpoint yet")
    log.info("%s has not finished; using its checkpoint at step %d", run, max(checkpoints))
    return checkpoints[max(checkpoints)]


def list_checkpoints(run: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    steps = {path.name.removeprefix("step-"): path for path in run.glob("checkpoints/step-*")}
    return dict(sorted((int(step), path) for step, path in steps.items() if step.isdecimal()))


def local_or_downloaded(name: str, *, weights: bool = True) -> Path:
    """The path if it exists, else a copy of what is at that URL, or of the hub's files of that id."""
    if is_url(name):
        return fetch(name)
    path = Path(name).expanduser()
    if path.exists():
        return Path(os.path.normpath(path.absolute()))
    if name.count("/") > 1 or name.startswith(("/", ".", "~")):
        raise InputError(f"{name}: no such file or folder")

    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=HUB_SIDE_FILES + ["*.safetensors"] * weights))
        if weights and not any(folder.glob("*.safetensors")):
            snapshot_download(name, allow_patterns=["pytorch_model*.bin"])
    except Exception as error:  # The hub's client raises the errors of several libraries.
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{name} is not a folder here, and the hub did not serve it: {reason}") from None
    return folder


def processor_folder(config: RunConfig, source: Source) -> Path:
    """--processor-path; else the one that an adapter or checkpoint was trained with; else the base model's folder."""
    run = find_run_folder(source.name) if source.overlays else None
    name = config.processor_path or (read_settings(run).get("processor_path") if run else None)
    return local_or_downloaded(name, weights=False) if name else source.folder


def find_run_folder(model: str | Path | None, adapters: Sequence[str | Path] = ()) -> Path | None:
    """The first of the adapters' folders, then the model's, that holds a run's settings. A checkpoint gives its run."""
    for name in filter(None, [*adapters, model]):
        path = fetch(str(name)) if is_url(str(name)) else Path(name).expanduser().absolute()
        folder = path.parent.parent if (path / CHECKPOINT_FILE).is_file() else path
        if (folder / ARGS_FILE).is_file():
            return folder
    return None


def read_settings(run_folder: Path) -> dict[str, Any]:
    """Other trainers write an args.json too; theirs gives no settings."""
    return dict(read_versioned(run_folder / ARGS_FILE).get("settings", {}))


def read_versioned(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object")
    if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError(f"{path} has format version {content['format_version']}; upgrade tunebook to read it")
    return content
