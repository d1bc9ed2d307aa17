"""Wraps any verb: inputs come down, an optional command runs before and after, and outputs go up."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from tunebook.core.console import log
from tunebook.core.errors import InputError, RunError
from tunebook.core.hardware import ranks
from tunebook.core.settings import RunConfig
from tunebook.core.sources.downloads import fetch
from tunebook.core.sources.remote import StorageError
from tunebook.core.training.mirror import Mirror

C = TypeVar("C", bound=RunConfig)


@contextmanager
def staged(config: C, verb: str) -> Iterator[C]:
    """Yields the config with local paths. Every rank must call this."""
    mirror = None
    if (url := config.train_url) and verb not in ("check", "plan"):
        if Path(url).resolve() == config.path("save").resolve():
            config = replace(config, train_url=None)
        else:
            mirror = Mirror(url, config.path("save"), owner=ranks.is_main())
    data, model = (fetch(url) if url else None for url in (config.data_url, config.checkpoint_url))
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

    yield config

    try:
        _run_command("--post-command", config.post_command, variables, ranks.is_main())
    finally:
        if mirror:
            try:
                mirror.upload_outputs()
            except StorageError as error:
                raise StorageError(
                    f"{error}. Everything is still in {config.save}; the same command tries again"
                ) from None


def _with_data(config: C, data: Path, verb: str) -> C:
    """Data paths start in a downloaded folder, or beside a downloaded file. The verb's own defaults to the download."""
    root = data if data.is_dir() else data.parent
    paths = {
        name: root / value for name in ("data_path", "eval_data_path", "data_dir") if (value := getattr(config, name))
    }
    paths.setdefault("eval_data_path" if verb == "eval" else "data_path", data)
    return replace(config, **paths)


def _run_command(option: str, command: str | None, variables: dict[str, str], takes_part: bool) -> None:
    if command:
        log.info("running %s: %s", option, command)
        status = (
            subprocess.run(command, shell=True, env=os.environ | variables, check=False).returncode if takes_part else 0
        )
        if status := next(filter(None, ranks.gather(status)), 0):
            raise RunError(f"{option} ended with status {status}")
