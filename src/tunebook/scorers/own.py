"""The user's own scorer. It runs in a process of its own, so that a hang or a crash leaves the run able to save."""

import subprocess
import sys
import time
from functools import lru_cache
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError
from tunebook.data.rows import Row
from tunebook.scorers.answer import Answer

SECONDS_TO_START = 30


def own_scorer(file: Path, name: str, seconds: float) -> "OwnScorer":
    """The same one for as long as its file stays the same, since loading may be slow."""
    if not file.is_file():
        raise InputError(f"the scorer {file}:{name}: no such file")
    return _started(file.absolute(), name, seconds, file.read_bytes())


@lru_cache(maxsize=16)
def _started(file: Path, name: str, seconds: float, _content: bytes) -> "OwnScorer":
    return OwnScorer(file, name, seconds)


class OwnScorer:
    def __init__(self, file: Path, name: str, seconds: float) -> None:
        self._title, self._seconds = f"the scorer {file}:{name}", seconds
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", "tunebook.scorers.worker", str(theirs.fileno())]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._ask(file, name, seconds)

    def __call__(self, output: Answer, row: Row) -> float:
        return float(self._ask(output, row))

    def _ask(self, *request: object) -> Any:
        start, fault, result = time.monotonic(), "has ended its process", None
        try:
            self._pipe.send(request)
            if self._pipe.poll(self._seconds + SECONDS_TO_START):
                fault, result = self._pipe.recv()
        except (EOFError, ConnectionError):
            pass
        finally:
            if fault:  # Also when interrupted, since its answer would be taken for the next one's.
                _started.cache_clear()
                self._process.kill()
                self._process.wait()
        if fault and time.monotonic() - start >= self._seconds:
            fault = f"took longer than --scorer-seconds {self._seconds:g}"
        if fault:
            raise InputError(f"{self._title} {fault}")
        return result
