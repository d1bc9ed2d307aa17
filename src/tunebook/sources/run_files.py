"""What a run's folder holds, and reading its versioned files."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError
from tunebook.core.files import read_versioned
from tunebook.core.model_files import ARGS_FILE
from tunebook.results import PREDICTIONS_FILE, SAMPLES_FILE, SCORES_FILE

Args = dict[str, Any]  # the content of an args.json

CHECKPOINT_FILE = "checkpoint.json"
DATA_FILE = "data-rows.json"
TINY_FOLDER, BASES_FOLDER = "tiny-base", "bases"
# They go up with every checkpoint. The settings come first, since they mark the place as a run.
RUNNING_FILES = (ARGS_FILE, DATA_FILE, "parameters.json", "metrics.jsonl", "train.log")
BEFORE_FOLDER = "before-training"  # the evaluation at step 0
BEFORE_FILES = tuple(f"{BEFORE_FOLDER}/{name}" for name in (SCORES_FILE, PREDICTIONS_FILE, SAMPLES_FILE))
REFERENCE_FILE = "reference-scores.npz"  # for DPO
SEEN_FILE = "seen-rows.npz"  # It stays out of exports, since it tells whether a given row was trained on.
SPLITS_KEY = "validation_splits"  # in args.json: the fingerprint of the rows that --val-ratio split, and the ratio
SCORED_KEY = "export_was_scored"  # in a run's args.json: whether eval.json is of the very weights in export/
NAMES_KEY = "file_names"  # in an export's args.json, in place of the settings that hold paths
BASE_KEY, REVISION_KEY = "base_model_name_or_path", "revision"  # as peft names them

# On object storage, each of these folders is whole only once its marker file is there, which is uploaded last.
MARKED_FOLDERS = {r"checkpoints/step-\d+/": CHECKPOINT_FILE, r"export/": ARGS_FILE}


def is_checkpoint_file(name: str) -> bool:
    return bool(re.fullmatch(r"__\d+_\d+\.distcp|\.metadata", name)) or name == CHECKPOINT_FILE


def is_run(folder: Path) -> bool:
    """An export has an args.json too, with `steps_done`."""
    try:
        args = read_versioned(folder / ARGS_FILE)
    except InputError:
        return False
    return "identity" in args and "steps_done" not in args


def list_checkpoints(run: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    steps = {path.name.removeprefix("step-"): path for path in run.glob("checkpoints/step-*")}
    ours = {step: path for step, path in steps.items() if step.isdecimal() and _holds_checkpoint(path)}
    return dict(sorted((int(step), path) for step, path in ours.items()))


def _holds_checkpoint(folder: Path) -> bool:
    with suppress(OSError):  # It may be a file, or be going.
        return (folder / CHECKPOINT_FILE).exists() or any(is_checkpoint_file(path.name) for path in folder.iterdir())
    return False


def read_settings(run_folder: Path) -> dict[str, Any]:
    """Other trainers write an args.json too; theirs gives no settings."""
    settings = read_versioned(run_folder / ARGS_FILE).get("settings", {})
    return settings if isinstance(settings, dict) else {}


def run_around(folder: Path) -> Path | None:
    """The run itself, or the one that this export lies in and was made from."""
    if is_run(folder):
        return folder
    if not (is_run(folder.parent) and (folder / ARGS_FILE).is_file()):
        return None
    own, runs = (read_versioned(each / ARGS_FILE).get("identity", {}) for each in (folder, folder.parent))
    # A later version may have added to the run's.
    return folder.parent if own and isinstance(own, dict) and own.items() <= runs.items() else None


def recorded_base(tuned: Path, base: str) -> str | None:
    """The fingerprint of the base that a checkpoint or an adapter was trained on. Other trainers record none."""
    is_checkpoint = (tuned / CHECKPOINT_FILE).is_file()
    if is_checkpoint and (found := read_versioned(tuned / CHECKPOINT_FILE).get("base_fingerprint")):
        return str(found)
    path = (tuned.parent.parent if tuned.parent.name == "checkpoints" else tuned) / ARGS_FILE
    args = read_versioned(path) if path.is_file() else {}
    if "adapted_fingerprint" in args and not is_checkpoint:
        return str(args["adapted_fingerprint"])
    # Early runs recorded only what was loaded. An adapter that continued another has the base of that one.
    loaded = os.path.normpath(str((args and read_settings(path.parent).get("load")) or "")).lstrip("./~")
    was_loaded = loaded and f"/{base}".endswith((f"/{loaded}", f"/{loaded}/export", f"/{loaded}-base"))
    return args.get("identity", {}).get("base model") if is_checkpoint or was_loaded else None


def without_unfinished(listing: dict[str, object]) -> dict[str, object]:
    """A run's listing without the checkpoints and the export whose upload did not finish."""

    def is_whole(name: str) -> bool:
        folders = ((re.match(pattern, name), marker) for pattern, marker in MARKED_FOLDERS.items())
        return all(not match or match[0] + marker in listing for match, marker in folders)

    return {name: stamp for name, stamp in listing.items() if is_whole(name) or ARGS_FILE not in listing}
