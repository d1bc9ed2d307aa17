"""What is at --train-url, which of it tunebook wrote, and whose turn it is to write."""

import json
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError, RunError, first_few, log
from tunebook.core.files import FORMAT_VERSION
from tunebook.core.model_files import ARGS_FILE
from tunebook.sources.remote import Remote, StorageError
from tunebook.sources.run_files import RUNNING_FILES, is_checkpoint_file

RECEIPT_FILE = "uploaded.json"
RECORD_FILE, LEASE_FILE = ".tunebook-uploads", ".tunebook-job"
SECONDS_BETWEEN_RENEWALS = 5.0
MISSED_RENEWALS = 3


def checkpoint_files(listing: Iterable[str]) -> dict[int, list[str]]:
    """The names of our files in each checkpoint's folder, whole or not, oldest first."""
    found: dict[int, list[str]] = {}
    for name in listing:
        if (match := re.fullmatch(r"checkpoints/step-(\d+)/(.+)", name)) and is_checkpoint_file(match[2]):
            found.setdefault(int(match[1]), []).append(match[2])
    return dict(sorted(found.items()))


class Bucket(Remote):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._job = uuid.uuid4().hex

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if it is absent or no JSON object."""
        with suppress(ValueError, TypeError):
            return dict(json.loads(self.read(name))) if self.exists(name) else {}
        return {}

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, json.dumps({"format_version": FORMAT_VERSION, **content}).encode())

    def own_files(self) -> set[str]:
        """Apart from checkpoints, which are known by their names."""
        if record := self.read_json(RECORD_FILE):
            return {*record["files"], RECEIPT_FILE}
        # Early runs kept no record. Without a receipt, one may have been in the middle of an export.
        receipt = self.read_json(RECEIPT_FILE)
        own = {*receipt["files"], RECEIPT_FILE} if {"format_version", "files"} <= receipt.keys() else set()
        return own | set(RUNNING_FILES) if self.holds_run() else own

    def holds_run(self) -> bool:
        args = self.read_json(ARGS_FILE)
        return "identity" in args and "steps_done" not in args

    def require_free(self, names: Iterable[str], listing: Collection[str]) -> set[str]:
        """Returns `own_files`."""
        own = self.own_files()
        if foreign := sorted(name for name in {*names, RECEIPT_FILE} - own if name in listing):
            raise InputError(
                f"--train-url {self.url} holds {first_few(foreign)}, which tunebook did not write. "
                "Move it, or name another place"
            )
        return own

    def reserve(self, names: Collection[str], listing: Collection[str]) -> set[str]:
        """Records the names as ours before they are written. Returns `own_files`."""
        own = self.require_free(names, listing)
        if not (own.issuperset(names) and RECORD_FILE in listing):
            self.write_json(RECORD_FILE, {"files": sorted({*own, *names})})
        return own

    def forget(self, names: Collection[str]) -> None:
        if names:
            self.write_json(RECORD_FILE, {"files": sorted(self.own_files() - {*names})})

    @contextmanager
    def lease(self, folder: Path) -> Iterator[None]:
        """Keeps other jobs out. A killed job's lease ends when it is no longer renewed."""
        holder = f"{socket.gethostname()}:{os.path.realpath(folder)}"
        # One that was taken for this very folder is over, since we hold the folder's lock.
        if (earlier := self.read_json(LEASE_FILE)) and earlier.get("holder") != holder:
            log.info("%s was last used by %s; looking whether that job still runs", self.url, earlier.get("holder"))
            for _ in range(MISSED_RENEWALS):
                time.sleep(SECONDS_BETWEEN_RENEWALS)
                if self.read_json(LEASE_FILE) not in (earlier, {}):
                    raise InputError(f"--train-url {self.url} is in use by the run in {earlier.get('holder')}")
        ended = threading.Event()

        def write() -> None:
            self.write_json(LEASE_FILE, {"holder": holder, "job": self._job, "time": time.time()})

        def renew() -> None:
            while not ended.wait(SECONDS_BETWEEN_RENEWALS):
                with suppress(RunError), self.without_retries():
                    self.require_lease()
                    write()

        write()
        renewing = threading.Thread(target=renew, daemon=True)
        renewing.start()
        try:
            yield
        finally:
            ended.set()
            renewing.join()
            with suppress(RunError), self.without_retries():
                self.require_lease()
                self.delete(LEASE_FILE)

    def require_lease(self) -> None:
        """Two jobs may have begun at the same moment, or an outage may have let another take over."""
        if (lease := self.read_json(LEASE_FILE)).get("job", self._job) != self._job:
            raise StorageError(f"{self.url} has been taken over by the run in {lease.get('holder')}")
