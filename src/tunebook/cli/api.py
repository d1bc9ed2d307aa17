"""`tunebook.train`, `evaluate`, `export`, `diff` and `load`. Their keyword arguments are the recipe's flags."""

import dataclasses
import importlib
import io
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.cli.argv import SEVERAL_PATHS
from tunebook.cli.finding import find_recipe, import_recipe, recipe_names
from tunebook.cli.help import ignored_flags
from tunebook.cli.parse import Command, as_flags, parse
from tunebook.cli.private_names import require_private_names
from tunebook.cli.recorded import with_loaded_settings
from tunebook.cli.results_folder import own_folder
from tunebook.console import printable
from tunebook.core.ascend import import_torch_npu
from tunebook.core.errors import InputError, RunError
from tunebook.core.files import read_json, read_versioned
from tunebook.core.model_files import ARGS_FILE
from tunebook.data.in_memory import is_table, table_file
from tunebook.results import INTERVALS_KEY, SCORES_FILE
from tunebook.settings.common import ModelSettings
from tunebook.sources.hubs import ask_hubs_again
from tunebook.sources.models import fetch_run_folder, find_source
from tunebook.sources.run_files import list_checkpoints, read_settings

# Flags of `predict` that say where its inputs are, and where its results go.
ONLY_FOR_THE_VERB = (
    *("data_path", "data_url", "data_dir", "images", "question", "context", "max_samples", "on_bad_row"),
    *("save", "train_url", "checkpoint_url", "pre_command", "post_command"),
)


@dataclass(frozen=True)
class Result:
    folder: Path
    scores: dict[str, Any]  # empty without evaluation data, or after `stop_at_step`
    intervals: dict[str, list[float]]


def train(recipe: str | os.PathLike[str], **settings: Any) -> Result:
    """Runs `tunebook RECIPE` in a process of its own, on all devices, and prints its progress.

    `data_path` and `eval_data_path` also take a DataFrame, a `datasets.Dataset` or a list of dicts.
    Raises `InputError` for bad input, and `RunError` for any other failure. An interrupt saves the run first.
    """
    folder = find_recipe(os.fspath(recipe))
    flags, command = _parse(folder, "train", settings)
    config = command.config
    _run(folder, "train", flags)
    run = config.path("save").absolute()
    # The eval.json of a run that was stopped is that of an earlier export.
    is_stopped = (
        max(list_checkpoints(run), default=0) == config.stop_at_step != read_json(run / ARGS_FILE)["total_steps"]
    )
    return Result(run, {}, {}) if is_stopped else _result(run)


def evaluate(
    path: str | os.PathLike[str], eval_data_path: Any, *, recipe: str | os.PathLike[str] | None = None, **settings: Any
) -> Result:
    """Scores a run, an export, a checkpoint or a hub id, as the verb `eval` does. The data is as for `train`."""
    folder = _recipe_folder(path, recipe, settings)
    flags, command = _parse(folder, "eval", {**settings, "load": os.fspath(path), "eval_data_path": eval_data_path})
    with nullcontext(command.config.save) if "save" in command.given else own_folder(command.config) as save:
        _run(folder, "eval", [*flags, f"--save={save}"])
    return _result(save.absolute())


def export(
    path: str | os.PathLike[str],
    save: str | os.PathLike[str],
    *,
    recipe: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Path:
    """Writes a run or a checkpoint into the folder `save`, as the verb `export` does, and returns that folder."""
    folder = _recipe_folder(path, recipe, settings)
    flags, command = _parse(folder, "export", {**settings, "load": os.fspath(path), "save": os.fspath(save)})
    if command.config.save.resolve() == Path(path).expanduser().resolve():
        raise InputError(f"{save} is what is to be exported. Name another folder, such as {Path(save, 'merged')}")
    _run(folder, "export", flags)
    return Path(command.config.save).absolute()


def diff(first: Any, second: Any = None, *more: Any, save: str | os.PathLike[str] = "runs/diff") -> dict[str, Any]:
    """Compares results or their folders with the first, or a run with its own start. Returns what diff.json holds."""
    from tunebook.evaluation.diff import diff as compare

    given = (each.folder if isinstance(each, Result) else each for each in (first, second, *more) if each)
    compare([Path(each).expanduser() for each in given], folder := Path(save).expanduser())
    return dict(read_json(folder / "diff.json"))


def _result(folder: Path) -> Result:
    scores = read_json(folder / SCORES_FILE) if (folder / SCORES_FILE).is_file() else {}
    return Result(folder, scores, scores.pop(INTERVALS_KEY, {}))


def _run(recipe: Path, verb: str, flags: list[str]) -> None:
    command = [sys.executable, "-P", "-u", "-m", "tunebook", str(recipe), verb, *flags]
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
    name, folder = os.fspath(path), _recipe_folder(path, recipe, settings)
    if idle := [each for each in ONLY_FOR_THE_VERB if settings.get(each) is not None]:
        raise InputError(
            f"`load` does not use {', '.join(idle)}. Its `predict` takes the inputs, and returns the results"
        )
    if not (folder / "predictor.py").is_file():
        raise InputError(f"{folder} has no predictor.py. Copy that of the recipe which it was made from")
    _, command = _parse(folder, "predict", {"num_workers": 0, **settings, "load": name})
    config = with_loaded_settings(command.config, "predict", command.given)
    import_torch_npu()
    require_private_names()
    from tunebook.core.device import activate_device, resolve_device

    activate_device(resolve_device(config.device))
    predictor = importlib.import_module(".predictor", import_recipe(folder).__package__)
    return predictor.Predictor(dataclasses.replace(config, on_bad_row="stop"))  # Results must match inputs one to one.


def _recipe_folder(
    path: str | os.PathLike[str], recipe: str | os.PathLike[str] | None, settings: dict[str, Any]
) -> Path:
    if "load" in settings:
        raise InputError("the first argument names the model, so `load` has no effect")
    ask_hubs_again()
    return find_recipe(os.fspath(recipe) if recipe else _recipe_of(os.fspath(path), settings.get("revision")))


def _recipe_of(name: str, revision: str | None) -> str:
    """The one that a run records. It is only ever the name of an installed recipe, never a path."""
    run, installed = fetch_run_folder(ModelSettings(load=name, revision=revision)), recipe_names()
    if recorded := run and read_versioned(run / ARGS_FILE).get("recipe"):
        found = [each for each in installed if each == recorded]
    else:
        found = _recipes_that_fit(name, revision, read_settings(run).keys() if run else ())
    if len(found) != 1:
        cause = f"was trained with {printable(str(recorded))}" if recorded else "does not show its recipe"
        raise InputError(f"{name} {cause}. Give `recipe`: {', '.join(installed)}, or your copy's folder")
    return found[0]


def _recipes_that_fit(name: str, revision: str | None, settings: Collection[str]) -> list[str]:
    """For earlier runs, by the names of their settings. For other models, by their type."""
    configs = {each: import_recipe(find_recipe(each)).Config for each in recipe_names()}
    found = [each for each in configs if {*settings} <= {own.name for own in dataclasses.fields(configs[each])}]
    if len(found) > 1:
        described = find_source(name, weights=False, revision=revision).folder / "config.json"
        model_type = read_json(described).get("model_type") if described.is_file() else None
        found = [each for each in found if model_type in configs[each].MODEL_TYPES]
    return found


def _parse(folder: Path, verb: str, settings: dict[str, Any]) -> tuple[list[str], Command[Any]]:
    main, complaint = import_recipe(folder), io.StringIO()
    for name in settings.keys() & SEVERAL_PATHS:
        sources = (
            [settings[name]]
            if is_table(settings[name]) or not isinstance(settings[name], list | tuple)
            else settings[name]
        )
        if not sources:
            raise InputError(f"{name} has no rows")
        paths = [table_file(each, name) if is_table(each) else each for each in sources]
        settings = settings | {name: None if paths == [None] else paths}
    flags = as_flags(main.Config, settings, folder.name)
    _refuse_idle(ignored_flags(main.Config, verb, flags), verb)
    try:
        with redirect_stderr(complaint), redirect_stdout(complaint):
            command = parse(main.Config, main.VERBS, [verb, *flags], folder)
    except SystemExit:
        raise InputError(complaint.getvalue().strip()) from None
    _refuse_idle(ignored_flags(main.Config, verb, flags, command.config.idle_in(verb)), verb)
    return flags, command


def _refuse_idle(flags: list[str], verb: str) -> None:
    if flags:
        names = ", ".join(each.removeprefix("--").removeprefix("no-").replace("-", "_") for each in flags)
        raise InputError(f"these settings have no effect on `{verb}`: {names}")
