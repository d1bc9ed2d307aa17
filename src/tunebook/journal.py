"""Keeps the results of a long job as they come, so that the same command goes on where it stopped."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from tunebook.core.errors import InputError
from tunebook.core.files import json_line, require_inside
from tunebook.results import remove_results, write_results

JOURNAL_FILE = ".tunebook-journal"


class Journal(Mapping[str, Any]):
    """Values by key, in a hidden file that only grows. Memory holds their offsets. For one rank, in a `with` block.

    A key should be a digest of all that decides its value.
    """

    def __init__(self, folder: Path) -> None:
        require_inside(folder, folder / JOURNAL_FILE)
        self._folder, self._file = folder, (folder / JOURNAL_FILE).open("a+b")
        self._offsets: dict[str, int] = {}

    def __enter__(self) -> Self:
        with suppress(OSError):  # Some file systems have no locks.
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise InputError(f"--save {self._folder} is in use by another job") from None
        end = self._file.seek(0)
        for line in self._file:
            if line.endswith(b"\n"):
                with suppress(ValueError, TypeError, LookupError):  # A crash has garbled it, so it is done again.
                    self._offsets[json.loads(line)[0]] = end
                end += len(line)
        self._file.truncate(end)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __contains__(self, key: object) -> bool:
        return key in self._offsets

    def __iter__(self) -> Iterator[str]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, key: str) -> Any:
        self._file.seek(self._offsets[key])
        return json.loads(self._file.readline())[1]

    def add(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            self._offsets[key] = self._file.seek(0, os.SEEK_END)
            self._file.write(json_line([key, value]).encode())
        self._file.flush()
        os.fsync(self._file.fileno())

    def write_lines(self, name: str, rows: Iterable[Any]) -> None:
        """Replaces the folder's earlier results with this file of JSON Lines."""
        remove_results(self._folder)
        write_results(self._folder, {name: map(json_line, rows)})
