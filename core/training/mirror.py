"""Keeps a copy of a run's folder at --train-url, from which a job resumes on any machine.

Object stores cannot rename, so a folder counts only with its marker file, which is deleted first and sent last.
"""

import json
from collections.abc import Callable
from pathlib import Path

from tunebook.core.console import log
from tunebook.core.errors import InputError
from tunebook.core.files import commit_folder, partial_path, read_json, write_json
from tunebook.core.hardware import ranks
from tunebook.core.sources.remote import Remote, StorageError
from tunebook.core.sources.run_files import (
    ARGS_FILE,
    CHECKPOINT_FILE,
    FORMAT_VERSION,
    PEFT_FILES,
    TUNED_FILES,
    list_checkpoints,
    without_unfinished,
)

# They go up with every checkpoint. The settings come first, since they mark the place as a run.
RUNNING_FILES = (ARGS_FILE, "parameters.json", "metrics.jsonl", "train.log")
# No library loads a model folder without one of the first three.
MARKERS = ("config.json", PEFT_FILES[0], TUNED_FILES[0], ARGS_FILE, "eval.json")
RECEIPT_FILE = "uploaded.json"


class Mirror:
    """`owner` is true on one rank for each copy of the local folder. Every rank must call each method."""

    def __init__(self, url: str, folder: Path, *, owner: bool) -> None:
        self._remote, self._folder, self._owner = Remote(url), folder, owner

    def download_run(self) -> None:
        if self._owner:
            self._download_run()
        ranks.barrier()

    def _download_run(self) -> None:
        listing = without_unfinished(self._remote.listing())
        if ARGS_FILE not in listing:
            if listing:
                raise InputError(f"--train-url {self._remote.url} holds files but is not a run. Name an empty place")
            return
        local = list_checkpoints(self._folder)
        identity = json.loads(self._remote.read(ARGS_FILE)).get("identity")
        if identity is None or (local and read_json(self._folder / ARGS_FILE).get("identity") != identity):
            raise InputError(f"--train-url {self._remote.url} holds another run than --save {self._folder}")

        folders = [
            name.removesuffix(f"/{CHECKPOINT_FILE}")
            for name in listing
            if name.startswith("checkpoints/") and name.endswith(CHECKPOINT_FILE)
        ]
        if max((int(name.rpartition("-")[2]) for name in folders), default=0) > max(local, default=0):
            for name in listing.keys() & RUNNING_FILES:
                self._remote.download(name, self._folder / name)
        for name in folders:
            self._download_checkpoint(name, listing)

    def _download_checkpoint(self, name: str, listing: dict[str, object]) -> None:
        folder = self._folder / name
        if folder.exists() and not self._is_uploaded(folder, listing):
            return
        # A node that does not share the folder has only its own ranks' files.
        target = folder if folder.exists() else partial_path(folder)
        absent = [file for file in listing if file.startswith(f"{name}/") and not (self._folder / file).exists()]
        if absent:
            log.info("downloading %s from %s", name, self._remote.url)
        for file in absent:
            self._remote.download(file, target / Path(file).name)
        if target != folder:
            commit_folder(target, folder)

    def _is_uploaded(self, checkpoint: Path, listing: dict[str, object]) -> bool:
        marker, manifest = f"checkpoints/{checkpoint.name}/{CHECKPOINT_FILE}", checkpoint / CHECKPOINT_FILE
        return marker in listing and manifest.is_file() and self._remote.read(marker) == manifest.read_bytes()

    def upload_checkpoints(self) -> None:
        """Sends the checkpoints that are not there yet, then removes those that the run has pruned."""
        local = {f"checkpoints/{folder.name}": folder for folder in list_checkpoints(self._folder).values()}
        pending: list[str] = []

        def unmark() -> None:
            listing = self._remote.listing()
            pending.extend(name for name in local if not self._is_uploaded(local[name], listing))
            for name in listing.keys() & [RECEIPT_FILE, *(f"{name}/{CHECKPOINT_FILE}" for name in pending)]:
                self._remote.delete(name)
            for name in RUNNING_FILES:
                self._remote.upload(self._folder / name, name)

        def send() -> None:
            for name in pending:
                for file in sorted((self._folder / name).iterdir()):
                    if file.name != CHECKPOINT_FILE:
                        self._remote.upload(file, f"{name}/{file.name}")

        def mark_and_prune() -> None:
            for name in pending:
                self._remote.upload(local[name] / CHECKPOINT_FILE, f"{name}/{CHECKPOINT_FILE}")
            old = [
                name
                for name in self._remote.listing()
                if name.startswith("checkpoints/") and name.rpartition("/")[0] not in local
            ]
            for name in sorted(old, key=lambda name: not name.endswith(CHECKPOINT_FILE)):
                self._remote.delete(name)

        _together(unmark, ranks.is_main())
        pending[:] = ranks.gather(pending)[0]
        _together(send, self._owner)
        _together(mark_and_prune, ranks.is_main())

    def upload_outputs(self) -> None:
        """Everything but the checkpoints. uploaded.json comes last, and lists the files."""
        _together(self._upload_outputs, ranks.is_main())

    def _upload_outputs(self) -> None:
        paths = [path.relative_to(self._folder) for path in sorted(self._folder.rglob("*")) if path.is_file()]
        paths = [
            path for path in paths if not any(part.startswith(".") or part == "checkpoints" for part in path.parts)
        ]
        names = [path.as_posix() for path in paths if path.name != RECEIPT_FILE]

        def marker_rank(name: str) -> int:
            file = name.rpartition("/")[2]
            return MARKERS.index(file) + 1 if file in MARKERS and name != ARGS_FILE else 0

        listing = self._remote.listing()
        outdated = [name for name in listing if name.startswith("export/") and (self._folder / "export").is_dir()]
        for name in [*listing.keys() & [RECEIPT_FILE], *sorted(outdated, key=marker_rank, reverse=True)]:
            self._remote.delete(name)
        for name in sorted(names, key=marker_rank):
            self._remote.upload(self._folder / name, name)
        sizes = {name: (self._folder / name).stat().st_size for name in names}
        write_json(self._folder / RECEIPT_FILE, {"format_version": FORMAT_VERSION, "files": sizes})
        self._remote.upload(self._folder / RECEIPT_FILE, RECEIPT_FILE)
        log.info("uploaded %d file(s) to %s", len(names), self._remote.url)


def _together(work: Callable[[], None], takes_part: bool) -> None:
    """A failure on any rank is raised on all, so that they can go on training in step."""
    failure = None
    try:
        if takes_part:
            work()
    except StorageError as error:
        failure = str(error)
    if failure := next(filter(None, ranks.gather(failure)), None):
        raise StorageError(f"the upload failed: {failure}")
