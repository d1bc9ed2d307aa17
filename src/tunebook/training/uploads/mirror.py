"""Keeps a run's checkpoints at --train-url, from which a job resumes on any machine.

Object stores cannot rename, so a checkpoint counts only with its manifest, which is deleted first and sent last. Each
rank moves its own share of the files.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError, log
from tunebook.core.files import partial_path
from tunebook.hardware import ranks
from tunebook.sources.run_files import (
    BEFORE_FILES,
    CHECKPOINT_FILE,
    REFERENCE_FILE,
    RUNNING_FILES,
    SEEN_FILE,
    list_checkpoints,
)
from tunebook.training.checkpoints.folders import Retention, commit_checkpoint
from tunebook.training.uploads.bucket import LEASE_FILE, RECEIPT_FILE, RECORD_FILE, Bucket, checkpoint_files
from tunebook.weights.checksums import is_own_share

_outer_end: ContextVar[ExitStack | None] = ContextVar("outer_end", default=None)


@contextmanager
def leases_ending_with(stack: ExitStack) -> Iterator[None]:
    """For a caller that goes on uploading after the run has closed."""
    token = _outer_end.set(stack)
    try:
        yield
    finally:
        _outer_end.reset(token)


class Mirror:
    """`owner` is true on one rank for each copy of the local folder. Every rank must call each method."""

    def __init__(self, url: str, folder: Path, *, owner: bool) -> None:
        self.bucket, self._folder, self._owner = Bucket(url), folder, owner
        self._unsent = [*BEFORE_FILES, REFERENCE_FILE, SEEN_FILE]  # They do not change after step 1, and may be large.
        self.is_shared = sum(ranks.gather(owner)) == 1
        ranks.on_main(self._require_run_or_nothing)

    def _require_run_or_nothing(self) -> None:
        listing = self.bucket.listing()
        if listing.keys() - {RECORD_FILE, LEASE_FILE} and not self.bucket.holds_run():
            raise InputError(f"--train-url {self.bucket.url} holds files but is not a run. Name an empty place")

    def steps(self) -> list[int]:
        """Of the whole checkpoints."""
        found = ranks.on_main(lambda: checkpoint_files(self.bucket.listing()))
        return [step for step, names in found.items() if CHECKPOINT_FILE in names]

    def read_json(self, name: str) -> dict[str, Any]:
        return ranks.on_main(lambda: self.bucket.read_json(name))

    def claim(self, cleanup: ExitStack) -> None:
        ranks.on_main(lambda: (_outer_end.get() or cleanup).enter_context(self.bucket.lease(self._folder)))

    def download_records(self) -> None:
        """The settings, the metrics, the log, and what was computed before training."""
        for name in (*RUNNING_FILES, *BEFORE_FILES, REFERENCE_FILE, SEEN_FILE) if self._owner else ():
            if self.bucket.exists(name):
                self.bucket.download(name, self._folder / name)
        ranks.barrier()

    def has(self, step: int) -> bool:
        """Whether the local checkpoint is the one that is there. One rank may ask alone."""
        name = f"checkpoints/step-{step}/{CHECKPOINT_FILE}"
        return self.bucket.read_json(name) == json.loads((self._folder / name).read_bytes())

    def download(self, step: int) -> None:
        """This rank's share of a checkpoint that is there, unless the folder holds it."""
        name, folder = f"checkpoints/step-{step}", self._folder / f"checkpoints/step-{step}"
        manifest = ranks.on_main(lambda: self.bucket.read(f"{name}/{CHECKPOINT_FILE}"))
        is_here = (folder / CHECKPOINT_FILE).is_file() and (folder / CHECKPOINT_FILE).read_bytes() == manifest
        target, files = folder if is_here else partial_path(folder), json.loads(manifest)["files"]
        ranks.barrier()

        def fetch() -> None:
            # Every node needs the index, which is the one file that no rank wrote.
            wanted = [file for file in files if (self._owner if file.startswith(".") else is_own_share(file))]
            absent = [file for file in wanted if not (target / file).exists()]
            if absent:
                log.info("downloading %s from %s", name, self.bucket.url)
            for file in absent:
                self.bucket.download(f"{name}/{Path(file).name}", target / Path(file).name)

        def commit() -> None:
            (target / CHECKPOINT_FILE).write_bytes(manifest)
            commit_checkpoint(target, folder)

        ranks.together(fetch)
        ranks.together(commit, self._owner and not is_here)

    def upload(self, step: int) -> None:
        """Sends the checkpoint unless it is there. Its records must have gone before it."""
        name, folder = f"checkpoints/step-{step}", self._folder / f"checkpoints/step-{step}"

        def unmark() -> list[str]:
            self.bucket.require_lease()
            if self.has(step):
                return []
            for stale in (RECEIPT_FILE, f"{name}/{CHECKPOINT_FILE}"):
                if self.bucket.exists(stale):
                    self.bucket.delete(stale)
            return [*json.loads((folder / CHECKPOINT_FILE).read_bytes())["files"]]

        def send() -> None:
            for file in filter(is_own_share, files):
                self.bucket.upload(folder / file, f"{name}/{file}")

        def mark() -> None:
            self.bucket.upload(folder / CHECKPOINT_FILE, f"{name}/{CHECKPOINT_FILE}")
            log.info("uploaded %s", name)

        if files := ranks.together(unmark, ranks.is_main())[0]:
            ranks.together(send)
            ranks.together(mark, ranks.is_main())

    def upload_records(self) -> None:
        def send() -> None:
            self.bucket.require_lease()
            names = [name for name in (*RUNNING_FILES, *self._unsent) if (self._folder / name).exists()]
            self.bucket.reserve(names, self.bucket.listing())
            for name in names:
                # As it is now: a file that grows while it is sent would not match its stated length.
                self.bucket.write(name, (self._folder / name).read_bytes())
            self._unsent = [name for name in self._unsent if name not in names]

        ranks.together(send, ranks.is_main())

    def prune(self, retention: Retention) -> None:
        def remove() -> None:
            self.bucket.require_lease()
            found, last = checkpoint_files(self.bucket.listing()), max(list_checkpoints(self._folder), default=0)
            whole = [step for step in found if CHECKPOINT_FILE in found[step] and step <= last]
            for step in found.keys() - retention.kept(whole):
                for file in sorted(found[step], key=lambda file: file != CHECKPOINT_FILE):
                    self.bucket.delete(f"checkpoints/step-{step}/{file}")

        ranks.together(remove, ranks.is_main())
