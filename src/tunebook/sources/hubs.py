"""Models on the Hugging Face Hub (`owner/name`) and on ModelScope (`modelscope://owner/name`)."""

import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from tunebook.cache import cache_folder
from tunebook.core.errors import InputError, first_few, log
from tunebook.core.files import digest, read_json, read_versioned, write_json
from tunebook.core.model_files import ARGS_FILE
from tunebook.environment import launched_as_rank
from tunebook.sources.remote import is_url

MODELSCOPE = "modelscope://"
SIDE_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py", "LICEN[CS]E*", "NOTICE*")
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")  # the first kind that the model has
PARALLEL_FILES = 8
SECONDS_TO_ANSWER = 20


def is_on_hub(name: str) -> bool:
    """A folder of that name wins."""
    is_path = name.count("/") > 1 or name.startswith(("/", ".", "~")) or Path(name).exists()
    return name.startswith(MODELSCOPE) or not (is_url(name) or is_path)


@dataclass(frozen=True)
class _HuggingFace:
    name: str
    revision: str | None
    how_to_log_in = "set HF_TOKEN"
    how_to_reach = f"Set HF_ENDPOINT to a mirror, or --load {MODELSCOPE}OWNER/NAME or a folder"

    @property
    def endpoint(self) -> str:
        from huggingface_hub import constants

        return str(constants.ENDPOINT)

    def files(self) -> list[str]:
        # Not `snapshot_download`: where a mirror lacks the tree listing, it returns whatever the cache has.
        from huggingface_hub import HfApi

        info = HfApi(self.endpoint).model_info(self.name, revision=self.revision, timeout=SECONDS_TO_ANSWER)
        return [file.rfilename for file in info.siblings or ()]

    def download(self, files: Sequence[str]) -> Path:
        from huggingface_hub import hf_hub_download

        def download(file: str, revision: str | None) -> Path:
            return Path(hf_hub_download(self.name, file, revision=revision, endpoint=self.endpoint))

        folder = download(files[0], self.revision).parents[files[0].count("/")]
        missing = [file for file in files if not (folder / file).exists()]
        with ThreadPoolExecutor(PARALLEL_FILES) as threads:
            # The folder is named after the commit, which a branch may leave meanwhile.
            for done, path in enumerate(threads.map(download, missing, [folder.name] * len(missing)), start=1):
                if _is_among(path.name, WEIGHT_FILES):
                    log.info("downloaded %s of %s (file %d of %d)", path.name, self.name, done, len(missing))
        return folder

    def cached(self) -> Path:
        from huggingface_hub import snapshot_download

        return Path(
            snapshot_download(self.name, revision=self.revision, allow_patterns=[*SIDE_FILES], local_files_only=True)
        )


@dataclass(frozen=True)
class _ModelScope:
    name: str
    revision: str | None
    client: Any
    how_to_log_in = "set MODELSCOPE_API_TOKEN"
    how_to_reach = "Set MODELSCOPE_ENDPOINT to a mirror, or --load a folder"

    @property
    def endpoint(self) -> str:
        return os.environ.get("MODELSCOPE_ENDPOINT", "ModelScope")

    def files(self) -> list[str]:
        listed = self.client.list_repo_files(self.name, "model", revision=self.revision)
        return [file.path for file in listed if file.type != "tree"]

    def download(self, files: Sequence[str]) -> Path:
        return Path(self.client.download_repo(self.name, "model", revision=self.revision, allow_patterns=[*files]))

    def cached(self) -> Path:
        return Path(self.client.download_repo(self.name, "model", revision=self.revision, local_files_only=True))


_Hub = _HuggingFace | _ModelScope


def download_model(name: str, revision: str | None, *, weights: bool) -> Path:
    """The model's folder in the hub's cache. One rank of each node asks the hub, and the others take its answer."""
    hub = _hub(name, revision)
    job = _job()
    answer = cache_folder() / "hubs" / digest(socket.gethostname(), hub.endpoint, name, revision, weights)
    answer.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(answer.with_suffix(".lock")):
        earlier = read_json(answer) if answer.exists() else {}
        if earlier.get("job") == job and Path(earlier["folder"]).is_dir():
            return Path(earlier["folder"])
        folder = _download(hub, weights)
        write_json(answer, {"job": job, "folder": folder})
        return folder


def _job() -> list[float]:
    launcher = psutil.Process(os.getppid() if launched_as_rank() else None)
    return [launcher.pid, launcher.create_time()]


def ask_hubs_again() -> None:
    """For a process that outlives a job, such as a notebook's."""
    for answer in (cache_folder() / "hubs").glob("[!.]*"):
        with suppress(InputError, OSError):
            if not answer.suffix and read_json(answer)["job"] == _job():
                answer.unlink()


def commit_of(folder: Path) -> str | None:
    """Of a folder in Hugging Face's cache."""
    return folder.name if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--") else None


def _hub(name: str, revision: str | None) -> _Hub:
    if not name.startswith(MODELSCOPE):
        return _HuggingFace(name, revision)
    try:
        from modelscope_hub import HubApi
    except ImportError:
        raise InputError(f"{name} needs ModelScope's client: pip install 'tunebook[modelscope]'") from None
    return _ModelScope(name.removeprefix(MODELSCOPE).strip("/"), revision, HubApi())


def _download(hub: _Hub, weights: bool) -> Path:
    wanted: list[str] = []
    try:
        if wanted := _wanted(hub.files(), weights):
            return hub.download(wanted)
    except Exception as error:  # The clients raise the errors of several libraries.
        if isinstance(error, OSError) and error.filename:
            raise  # such as a full disk
        if refusal := _refusal(hub, error):
            raise InputError(refusal) from None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        folder = _cached(hub)
        lacking = (
            [file for file in wanted or _needed(folder, weights) if not (folder / file).exists()] if folder else wanted
        )
        if folder and not lacking:
            log.info("using the copy of %s in the cache, without asking %s: %s", hub.name, hub.endpoint, reason)
            return folder
        if wanted or folder:
            raise InputError(
                f"the download of {hub.name} from {hub.endpoint} did not finish ({reason}), and the cache lacks "
                f"{first_few(lacking, 3)}. The same command fetches the rest. If that fails too: {hub.how_to_reach}"
            ) from None
        raise InputError(
            f"{hub.name} is not a folder here, and {hub.endpoint} did not serve it ({reason}). {hub.how_to_reach}"
        ) from None
    raise InputError(f"{hub.name} on {hub.endpoint} has no config and no weights in a form that tunebook reads")


def _wanted(files: Sequence[str], weights: bool) -> list[str]:
    """Subfolders' weights are other variants, or a trainer's checkpoints."""
    kinds = ([file for file in files if "/" not in file and fnmatch(file, pattern)] for pattern in WEIGHT_FILES)
    # An export's list of its files comes first, so that `_needed` knows what a download that was cut short lacks.
    side_files = sorted((file for file in files if _is_among(file, SIDE_FILES)), key=lambda file: file != ARGS_FILE)
    return side_files + (next(filter(None, kinds), []) if weights else [])


def _needed(folder: Path, weights: bool) -> list[str]:
    """What the files in the cache say that the model has."""
    listed = read_versioned(folder / ARGS_FILE).get("files", []) if (folder / ARGS_FILE).is_file() else []
    present = sorted(path.name for path in folder.iterdir())
    for index in (name for name in present if name.endswith(".index.json")):
        listed += sorted({*read_json(folder / index).get("weight_map", {}).values()})
    needed = _wanted([*dict.fromkeys([*present, *listed])], weights)
    return needed + ["model.safetensors"] * (weights and not any(_is_among(file, WEIGHT_FILES) for file in needed))


def _is_among(file: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(file, pattern) for pattern in patterns)


def _refusal(hub: _Hub, error: Exception) -> str | None:
    """None if the hub did not answer, or failed."""
    kind = type(error).__name__
    status = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)
    if kind == "GatedRepoError":
        return f"{hub.name} is gated. Accept its terms at {hub.endpoint}/{hub.name}, and {hub.how_to_log_in}"
    if kind == "RevisionNotFoundError":
        return f"{hub.name} has no revision {hub.revision} on {hub.endpoint}"
    if status == 403:
        return f"{hub.endpoint} refuses access to {hub.name}. If your account may read it, {hub.how_to_log_in}"
    if status in (401, 404) or kind == "HFValidationError":
        model = hub.name + f" at revision {hub.revision}" * bool(hub.revision)
        return f"{model} is neither a folder here nor a model on {hub.endpoint}. If it is private, {hub.how_to_log_in}"
    return None


def _cached(hub: _Hub) -> Path | None:
    with suppress(Exception):  # Each client has its own error for a model that its cache lacks.
        return hub.cached()
    return None
