"""`tunebook.train` and `tunebook.load`. Their keyword arguments are the recipe's flags."""

import dataclasses
import importlib
import io
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from tunebook.core.cli.finding import find_recipe, import_recipe, recipe_names
from tunebook.core.cli.help import warn_of_ignored_flags
from tunebook.core.cli.parse import as_flags, parse
from tunebook.core.errors import InputError, RunError
from tunebook.core.files import read_json
from tunebook.core.hardware.ascend import import_torch_npu
from tunebook.core.results import INTERVALS_KEY, SCORES_FILE
from tunebook.core.sources.models import find_run_folder, find_source
from tunebook.core.sources.run_files import ARGS_FILE, list_checkpoints, read_settings


@dataclass(frozen=True)
class Result:
    folder: Path
    scores: dict[str, Any]  # empty without evaluation data, or after `stop_at_step`
    intervals: dict[str, list[float]]


def train(recipe: str | os.PathLike[str], **settings: Any) -> Result:
    """Runs `tunebook RECIPE` in a process of its own, on all devices, and prints its progress.

    Raises `InputError` for bad input, and `RunError` for any other failure. An interrupt saves the run first.
    """
    folder = find_recipe(os.fspath(recipe))
    flags, config = _parse(folder, "train", settings)
    _run([sys.executable, "-P", "-u", "-m", "tunebook", str(folder), "train", *flags])
    run = config.path("save").absolute()
    # The eval.json of a run that was stopped is that of an earlier export.
    is_stopped = (
        max(list_checkpoints(run), default=0) == config.stop_at_step != read_json(run / ARGS_FILE)["total_steps"]
    )
    scores = read_json(run / SCORES_FILE) if (run / SCORES_FILE).is_file() and not is_stopped else {}
    return Result(run, scores, scores.pop(INTERVALS_KEY, {}))


def _run(command: list[str]) -> None:
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors:
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        # In a group of its own, or it would get Ctrl-C twice, and end without saving.
        with subprocess.Popen(command, process_group=0, text=True, errors="replace", **options) as job:
            try:
                _print_lines(job)
            except KeyboardInterrupt:
                job.send_signal(signal.SIGINT)
                _print_lines(job)
                raise
        errors.seek(0)
        message = errors.read().strip()
    if job.returncode:
        error = InputError if job.returncode == InputError.status else RunError
        raise error(f"\n{message}".split("\nerror: ", 1)[-1].strip() or f"it ended with status {job.returncode}")
    if message:
        print(message, file=sys.stderr)


def _print_lines(job: subprocess.Popen[str]) -> None:
    """Through `sys.stdout`, which is what a notebook shows."""
    for line in job.stdout or ():
        print(line, end="", flush=True)


def load(path: str | os.PathLike[str], *, recipe: str | os.PathLike[str] | None = None, **settings: Any) -> Any:
    """A run, an export or a checkpoint on one device, as an object with `predict`, whose docstring says what it takes.

    The run's prompt and limits hold unless `settings` give others. A copied recipe's run needs that `recipe` folder.
    """
    name = os.fspath(path)
    folder = find_recipe(os.fspath(recipe) if recipe else _recipe_of(name))
    if not (folder / "predictor.py").is_file():
        raise InputError(f"{folder} has no predictor.py. Copy that of the recipe which it was made from")
    flags, config = _parse(folder, "predict", {"num_workers": 0, **settings, "load": name})
    warn_of_ignored_flags(type(config), "predict", flags)
    import_torch_npu()
    from tunebook.core.hardware.device import activate_device, resolve_device

    activate_device(resolve_device(config.device))
    predictor = importlib.import_module(".predictor", import_recipe(folder).__package__)
    return predictor.Predictor(dataclasses.replace(config, on_bad_row="stop"))  # Results must match inputs one to one.


def _recipe_of(name: str) -> str:
    """By the names of a run's settings, which each recipe has its own of, or else by the model's type."""
    recipes: dict[str, ModuleType] = {each: import_recipe(find_recipe(each)) for each in recipe_names()}
    run = find_run_folder(name)
    stored = read_settings(run).keys() if run else set()
    found = [each for each, main in recipes.items() if stored <= {own.name for own in dataclasses.fields(main.Config)}]
    if len(found) > 1:
        described = find_source(name, weights=False).folder / "config.json"
        model_type = read_json(described).get("model_type") if described.is_file() else None
        found = [each for each in found if model_type in recipes[each].Config.MODEL_TYPES]
    if len(found) != 1:
        raise InputError(f"{name} does not show its recipe. Give `recipe`: {', '.join(recipes)}, or your copy's folder")
    return found[0]


def _parse(folder: Path, verb: str, settings: dict[str, Any]) -> tuple[list[str], Any]:
    main, complaint = import_recipe(folder), io.StringIO()
    flags = as_flags(main.Config, settings, folder.name)
    try:
        with redirect_stderr(complaint), redirect_stdout(complaint):
            return flags, parse(main.Config, main.VERBS, [verb, *flags], folder)[1]
    except SystemExit:
        raise InputError(complaint.getvalue().strip()) from None
