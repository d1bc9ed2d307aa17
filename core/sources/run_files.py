"""What a run's folder holds, and reading its versioned files."""

import re
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError
from tunebook.core.files import read_json

FORMAT_VERSION = 1

ARGS_FILE = "args.json"
CHECKPOINT_FILE = "checkpoint.json"
TINY_FOLDER = "tiny-base"
BASE_KEY = "base_model_name_or_path"
# The two forms of "tuned weights alone": the file that describes them, and the file that holds them.
PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")
TUNED_FILES = ("tuning.json", "tuned.safetensors")

# On object storage, each of these folders is whole only once its marker file is there, which is uploaded last.
MARKED_FOLDERS = {r"checkpoints/step-\d+/": CHECKPOINT_FILE, r"export/": ARGS_FILE}


def list_checkpoints(run: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    steps = {path.name.removeprefix("step-"): path for path in run.glob("checkpoints/step-*")}
    return dict(sorted((int(step), path) for step, path in steps.items() if step.isdecimal()))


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


def without_unfinished(listing: dict[str, object]) -> dict[str, object]:
    """A run's listing without the checkpoints and the export whose upload did not finish."""

    def is_whole(name: str) -> bool:
        folders = ((re.match(pattern, name), marker) for pattern, marker in MARKED_FOLDERS.items())
        return all(not match or match[0] + marker in listing for match, marker in folders)

    return {name: stamp for name, stamp in listing.items() if is_whole(name) or ARGS_FILE not in listing}
