"""Wraps any verb: inputs come down, an optional command runs before and after, and outputs go up."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tunebook.cli.parse import Command
from tunebook.cli.recorded import with_loaded_settings, with_resumed_settings
from tunebook.cli.results_folder import own_folder
from tunebook.core.errors import Incomplete, InputError, RunError, log
from tunebook.core.files import read_versioned
from tunebook.core.model_files import ARGS_FILE
from tunebook.hardware import ranks
from tunebook.results import ACCEPTED_FILE, EVALUATION_FILES, PREDICTIONS_FILE, REVIEW_FILE, own_results, require_free
from tunebook.settings.common import HUB_PREFIX, RunConfig
from tunebook.sources.downloads import fetch
from tunebook.sources.remote import StorageError
from tunebook.sources.run_files import Args, is_run, list_checkpoints
from tunebook.training.uploads.bucket import Bucket
from tunebook.training.uploads.mirror import leases_ending_with
from tunebook.training.uploads.outputs import require_place, upload_outputs

C = TypeVar("C", bound=RunConfig)


@contextmanager
def staged(command: Command[C]) -> Iterator[C]:
    """Yields the config with local paths, and with what its folders have recorded. Every rank must call this."""
    config, verb = command.config, command.verb
    with ExitStack() as stack:
        if "save" not in command.given and config.OWN_VERBS.get(verb, verb) in ("eval", "predict"):
            config = replace(config, save=ranks.on_main(lambda: stack.enter_context(own_folder(config))))
        with _transferring(config, verb) as (config, bucket):
            if resumed := verb == "train" and ranks.on_main(lambda: _resumed_run(config.path("save"), bucket)):
                yield with_resumed_settings(config, resumed, command.given)
            else:
                yield with_loaded_settings(config, verb, command.given)


def _resumed_run(folder: Path, bucket: Bucket | None) -> Args | None:
    if is_run(folder) and list_checkpoints(folder):
        return read_versioned(folder / ARGS_FILE)
    return bucket.read_json(ARGS_FILE) if bucket and bucket.holds_run() else None


@contextmanager
def _transferring(config: C, verb: str) -> Iterator[tuple[C, Bucket | None]]:
    bucket = None
    if (url := config.train_url) and verb not in ("check", "plan"):
        if Path(url).resolve() == config.path("save").resolve():
            config = replace(config, train_url=None)
        else:
            bucket = Bucket(url)
    ranks.on_main(lambda: _require_place(config, verb, bucket))
    data = fetch(config.data_url) if config.data_url else None
    model = None
    if config.checkpoint_url:
        weights = verb not in ("check", "plan") or bool(config.pre_command)
        model = fetch(config.checkpoint_url, inside=config.load, model_types=config.MODEL_TYPES, weights=weights)
    places = {"TUNEBOOK_DATA": data, "TUNEBOOK_MODEL": model, "TUNEBOOK_SAVE": config.save}
    variables = {name: str(path.absolute()) for name, path in places.items() if path}

    _run_command("--pre-command", config.pre_command, variables, ranks.leads_node())
    if data:
        config = _with_data(config, data, verb)
    if model and config.load and not (model / config.load).exists():
        raise InputError(f"--load {config.load} is not inside --checkpoint-url {config.checkpoint_url}")
    if model:
        # The URL itself where it is the model, so that adapters can find their base from any machine.
        config = replace(config, load=str(model / config.load) if config.load else config.checkpoint_url)

    with ExitStack() as lease:
        shortfall = None
        try:
            with leases_ending_with(lease):
                yield config, bucket
        except Incomplete as error:
            shortfall = error

        try:
            _run_command("--post-command", config.post_command, variables, ranks.is_main())
        finally:
            if bucket:
                try:
                    upload_outputs(bucket, config.path("save"))
                except RunError as error:
                    start = "the upload failed: " * isinstance(error, StorageError)
                    error.args = (
                        f"{start}{error}. Everything is still in {config.save}; the same command tries again",
                    )
                    raise
    if shortfall:
        raise shortfall


def _require_place(config: RunConfig, verb: str, bucket: Bucket | None) -> None:
    """Before the work, so that a taken name costs nothing. `open_run` does the same for training."""
    names = ["config.json", "model.safetensors", ARGS_FILE] if verb == "export" else []
    if verb in ("eval", "predict"):
        folder, names = (
            config.path("save"),
            [*config.RESULT_FILES, *(EVALUATION_FILES if verb == "eval" else [PREDICTIONS_FILE])],
        )
        if own_results(folder) & {REVIEW_FILE, ACCEPTED_FILE}:
            raise InputError(f"--save {folder} holds a review, which must stay. Name another")
        if is_run(folder):
            raise InputError(
                f"--save {folder} is a run, whose results must stay. Name another, such as {folder / verb}"
            )
        require_free(folder, names)
    if bucket and verb != "train":
        require_place(bucket, config.path("save"), names)


def _with_data(config: C, data: Path, verb: str) -> C:
    """Data paths start in a downloaded folder, or beside a downloaded file. The verb's own defaults to the download."""
    root = data if data.is_dir() else data.parent

    def inside(path: Path) -> Path:
        return path if str(path).startswith(HUB_PREFIX) else root / path

    paths: dict[str, Any] = {
        name: inside(value) for name in ("data_path", "eval_data_path", "data_dir") if (value := getattr(config, name))
    }
    paths |= {name: (*map(inside, getattr(config, name)),) for name in ("more_data_paths", "more_eval_data_paths")}
    paths.setdefault("eval_data_path" if verb == "eval" else "data_path", data)
    return replace(config, **paths)


def _run_command(option: str, command: str | None, variables: dict[str, str], takes_part: bool) -> None:
    if command:
        log.info("running %s", option)  # not its text, which may hold a token
        status = (
            subprocess.run(command, shell=True, env=os.environ | variables, check=False).returncode if takes_part else 0
        )
        if status := next(filter(None, ranks.gather(status)), 0):
            raise RunError(f"{option} ended with status {status}")
