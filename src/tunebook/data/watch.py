"""Notices when a file that is read in place changes under its reader."""

import os
import weakref
from pathlib import Path

from tunebook.core.errors import InputError
from tunebook.core.files import file_digest


class Watch:
    """A file that is replaced by renaming does not count: its readers still have the old one open."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._state = self._read_state()

    def _read_state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def require_content(self, fingerprint: str) -> None:
        """A `touch` costs one pass over the file."""
        state = self._read_state()
        if state != self._state and not (self._path.is_file() and file_digest(self._path) == fingerprint):
            raise InputError(f"{self._path} has changed since it was opened. To resume a run, put it back as it was")
        self._state = state
