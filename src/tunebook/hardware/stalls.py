"""Notices a frozen rank. Each rank posts a pulse to the job's store, and reads the others' while it gets nowhere.

A silent rank is frozen wherever it is. One that still posts counts as frozen only during a pass over the data, since
elsewhere the ranks may well be waiting for one that downloads, exports or uploads.
"""

import json
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from time import monotonic

import torch.distributed as dist

from tunebook.console import report
from tunebook.core.errors import first_few, log
from tunebook.signals import stop_signal

SECONDS_BETWEEN_PULSES = 2
SECONDS_BEFORE_WARNING = 120
SECONDS_AFTER_SIGNAL = 20
DISTRIBUTED = str(Path(dist.__file__).parent)


@dataclass
class Pulse:
    host: str = ""
    beats: int = 0
    marks: int = 0  # the points passed that every rank passes
    in_pass: bool = False
    place: str = ""  # of the main thread
    in_collective: bool = False


_own = Pulse()


def mark_progress() -> None:
    _own.marks += 1


@contextmanager
def expecting_progress(expected: bool = True) -> Iterator[None]:
    before, _own.in_pass = _own.in_pass, expected
    try:
        yield
    finally:
        _own.in_pass = before
        mark_progress()


class StallWatch:
    """`limit` is in seconds, and 0 means none."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, limit: float) -> None:
        self._store, self._rank, self._limit = store, rank, limit or float("inf")
        self._keys = [f"tunebook/pulse/{each}" for each in range(world_size)]
        self._warn_after = min(SECONDS_BEFORE_WARNING, self._limit / 2)
        self._seen: dict[object, tuple[object, float]] = {}
        self._marks, self._warned = 0, False
        _own.host, _own.marks = socket.gethostname(), 0
        self._post()

    def _post(self) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        _own.beats += 1
        _own.place = f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{frame.f_lineno})"
        _own.in_collective = frame.f_code.co_filename.startswith(DISTRIBUTED)
        self._store.set(self._keys[self._rank], json.dumps(astuple(_own)))
        self._posted = monotonic()

    def _unchanged(self, key: object, value: object) -> float:
        """For how many seconds, by this host's clock."""
        if key not in self._seen or self._seen[key][0] != value:
            self._seen[key] = value, monotonic()
        return monotonic() - self._seen[key][1]

    def poll(self) -> str | None:
        """Why the job should end, if it should. Call it often, from a thread."""
        if monotonic() - self._posted < min(SECONDS_BETWEEN_PULSES, self._warn_after / 4):
            return None
        self._post()
        if self._marks != _own.marks:
            self._marks, self._seen, self._warned = _own.marks, {}, False
            return None
        if not self._store.check(self._keys):
            return None
        pulses = [Pulse(*json.loads(value)) for value in self._store.multi_get(self._keys)]
        silences = [self._unchanged(rank, pulse.beats) for rank, pulse in enumerate(pulses)]
        stalled = self._unchanged("marks", [(pulse.marks, pulse.in_pass) for pulse in pulses])
        motionless = self._unchanged("places", [replace(pulse, beats=0) for pulse in pulses])

        silent = [
            rank for rank, seconds in enumerate(silences) if seconds > min(self._warn_after, SECONDS_AFTER_SIGNAL)
        ]
        if silent:
            stalled = motionless = max(silences)
        elif not all(pulse.in_pass for pulse in pulses):
            return None
        behind = silent or _last(pulses)
        places = [f"rank {rank} on {pulses[rank].host}, in {pulses[rank].place}" for rank in behind]
        finding = f"the job has got nowhere for {stalled:.0f} s. " + (
            f"{'Silent' if silent else 'Behind'}: {first_few(places)}" if behind else f"This rank is in {_own.place}"
        )
        if stalled > self._limit:
            return f"{finding}. --stall-minutes sets this limit"
        if stop_signal() and behind and motionless > SECONDS_AFTER_SIGNAL:
            return f"stopped without saving, since {finding}"
        if behind and stalled > self._warn_after and not self._warned:
            self._warned = True
            if self._rank == min(set(range(len(pulses))) - set(silent)):
                log.warning("%s", finding) if self._rank == 0 else report(f"warning: {finding}")
        return None


def _last(pulses: list[Pulse]) -> list[int]:
    """The ranks that the others are waiting for; none if they are all alike."""
    standings = [(pulse.marks, pulse.in_collective) for pulse in pulses]
    last = [rank for rank, standing in enumerate(standings) if standing == min(standings)]
    return last if len(last) < len(pulses) else []
