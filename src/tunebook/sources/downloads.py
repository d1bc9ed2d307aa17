"""Downloads from URLs and from hubs, once for all the ranks that share a cache folder."""

import json
import os
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from tunebook.cache import cached_folder, make_room
from tunebook.console import track
from tunebook.core.errors import InputError, log
from tunebook.core.files import digest, read_json
from tunebook.core.model_files import ARGS_FILE, PEFT_FILES
from tunebook.sources.adapters import WEIGHT_SUFFIXES
from tunebook.sources.hubs import MODELSCOPE, download_model, is_on_hub
from tunebook.sources.remote import Remote, is_url
from tunebook.sources.run_files import without_unfinished

TENSOR_SUFFIXES = (*WEIGHT_SUFFIXES, ".distcp", ".onnx")


def require_tunable(config: Mapping[str, Any], place: object, model_types: Sequence[str]) -> None:
    """Judges a checkpoint by its config.json."""
    if (found := config.get("model_type")) not in model_types:
        raise InputError(f"{place} holds a model of type {found}; this recipe tunes {' or '.join(model_types)}")
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        if described := part.get("quantization_config"):
            method = isinstance(described, dict) and described.get("quant_method")
            raise InputError(
                f"{place} is quantised{f' ({method})' if method else ''} and cannot be tuned; "
                "load the unquantised checkpoint"
            )


def fetch(url: str, *, inside: str | None = None, model_types: Sequence[str] = (), weights: bool = True) -> Path:
    """A local copy of the file or folder at `url`, made anew when that changes. A local path is used in place.

    Of a run's checkpoints it takes only the one that --load would, given the path `inside` the run. With
    `model_types`, a model that cannot be tuned is refused first. Without `weights`, a folder comes without them.
    """
    if url.startswith(MODELSCOPE):
        raise InputError(f"{url}: only --load and --processor-path take a ModelScope id")
    if not is_url(url) or url.startswith("file://"):
        path = Path(url.removeprefix("file://")).expanduser().absolute()
        if not path.exists():
            raise InputError(f"{url}: no such file or folder")
        return path
    remote = Remote(url)
    files = without_unfinished(remote.listing())
    files = {name: files[name] for name in _without_spare_checkpoints(remote, files, inside)}
    if not files:
        raise InputError(f"{url}: there is nothing there")
    # An adapter may come with a config.json, but its base is judged by itself.
    described, adapter = (PurePosixPath(inside or "", name).as_posix() for name in ("config.json", PEFT_FILES[0]))
    if model_types and described in files and adapter not in files:
        with tempfile.TemporaryDirectory() as folder:
            remote.download(described, path := Path(folder, "config.json"))
            require_tunable(read_json(path), url, model_types)
    if not weights and (others := {name: files[name] for name in files if not name.endswith(TENSOR_SUFFIXES)}):
        files = others
    own_name = PurePosixPath(unquote(remote.url.partition("?")[0])).name

    def download(partial: Path) -> None:
        make_room(sum(state[0] or 0 for state in files.values() if isinstance(state, tuple)))
        log.info("downloading %d file(s) from %s", len(files), url)
        for name in track(files, "downloading", len(files)):
            remote.download(name, partial / own_name / name)

    return cached_folder("downloads", digest(remote.url, files), download) / own_name


def _without_spare_checkpoints(remote: Remote, names: Collection[str], inside: str | None) -> list[str]:
    steps = {name: int(found[1]) for name in names if (found := re.match(r"checkpoints/step-(\d+)/", name))}
    if not steps or ARGS_FILE not in names:
        return [*names]
    wanted = max(steps.values())
    if inside and Path(inside) != Path():
        wanted = next((step for name, step in steps.items() if Path(name).is_relative_to(inside)), 0)
    elif (
        f"export/{ARGS_FILE}" in names and json.loads(remote.read(f"export/{ARGS_FILE}")).get("steps_done", 0) >= wanted
    ):
        wanted = 0
    return [name for name in names if steps.get(name, wanted) == wanted]


def local_or_downloaded(
    name: str, *, weights: bool = True, model_types: Sequence[str] = (), revision: str | None = None
) -> Path:
    """The path if it exists, else a copy of what is at that URL, or of a hub's model of that id."""
    if is_on_hub(name):
        folder = download_model(name, revision, weights=False)
        if model_types and (folder / "config.json").is_file() and not (folder / PEFT_FILES[0]).is_file():
            require_tunable(read_json(folder / "config.json"), name, model_types)
        return download_model(name, revision, weights=True) if weights else folder
    if is_url(name):
        return fetch(name, model_types=model_types, weights=weights)
    if not (path := Path(name).expanduser()).exists():
        raise InputError(f"{name}: no such file or folder")
    return Path(os.path.normpath(path.absolute()))


def without_weights(name: str, model_types: Sequence[str] = ()) -> Path | None:
    """Where to look for a run's settings. None for a model on ModelScope, or an archive at a URL."""
    if not is_url(name):
        return Path(name).expanduser().absolute()
    is_folder = not name.startswith(MODELSCOPE) and (name.startswith("file://") or "" not in Remote(name).listing())
    return fetch(name, model_types=model_types, weights=False) if is_folder else None
