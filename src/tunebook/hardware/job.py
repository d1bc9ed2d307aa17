"""Runs one rank of a job. When any rank fails or freezes, all end, with one message and status."""

import json
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist
import transformers

from tunebook.console import report
from tunebook.core.device import activate_device, resolve_device
from tunebook.core.errors import RunError, Terminated, as_run_error
from tunebook.environment import launched_as_rank
from tunebook.hardware import out_of_memory, ranks
from tunebook.hardware.stalls import StallWatch
from tunebook.signals import stop_signal

FAILURE_KEY = "tunebook/failure"
POLL_SECONDS = 0.25


def run_job(work: Callable[[], None], requested_device: str | None, stall_minutes: float = 0) -> int:
    """Returns the exit status. A process group that was there before stays."""
    device = resolve_device(requested_device)
    activate_device(device)
    # transformers draws its own bars on every rank, and into log files.
    transformers.logging.disable_progress_bar()
    with suppress(ValueError):  # Each data file stays open, and the usual soft limit is 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    had_group = dist.is_initialized()
    if launched_as_rank():
        ranks.start_process_group(device)
    watch = _FailureWatch(60 * stall_minutes) if ranks.world_size() > 1 else None
    try:
        work()
        ranks.barrier()
    except (Exception, KeyboardInterrupt) as error:
        status, message = _describe(error)
        if watch:
            watch.fail(status, message)
        report(message)
        return status
    finally:
        out_of_memory.advise_when_out_of_memory(None)
        if watch:
            watch.stop()
        if dist.is_initialized() and not had_group:
            dist.destroy_process_group()
    return 0


def _describe(error: Exception | KeyboardInterrupt) -> tuple[int, str]:
    if isinstance(error, KeyboardInterrupt):
        return 130, "interrupted"
    if isinstance(error, Terminated):
        return error.status, str(error)
    if out_of_memory.is_out_of_memory(error):
        return 1, f"error: {out_of_memory.explain(error)}"
    is_foreseen = isinstance(error, RunError | OSError)
    start = "error: " if is_foreseen else f"rank {ranks.rank()} failed:\n" * (ranks.world_size() > 1)
    return as_run_error(error).status, f"{start}{as_run_error(error)}"


class _FailureWatch:
    """Polls the job's store from a thread, since the main thread may be stuck in a collective."""

    def __init__(self, stall_seconds: float) -> None:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=60))
        self._stalls = StallWatch(self._store, ranks.rank(), ranks.world_size(), stall_seconds)
        self._exiting = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def fail(self, status: int, message: str, *, speaks: bool = False) -> NoReturn:
        """The first failure wins: later ones are usually its echo, such as a closed connection."""
        own = json.dumps([status, message, ranks.rank() if speaks else None])
        first: str | bytes = own
        try:
            first = self._store.compare_set(FAILURE_KEY, "", own)
        finally:
            self._exit(*json.loads(first))

    def _poll(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            try:
                if self._store.check([FAILURE_KEY]):
                    self._exit(*json.loads(self._store.get(FAILURE_KEY)))
                if finding := self._stalls.poll():
                    self.fail(128 + stop_signal() if stop_signal() else 1, f"error: {finding}", speaks=True)
            except dist.DistError:
                if not self._stopped.wait(4 * POLL_SECONDS):
                    self._exit(1, "error: lost contact with the launcher on node 0")

    def _exit(self, status: int, message: str, speaker: int | None = None) -> NoReturn:
        """Each node's first rank speaks, unless one is named because that rank may be frozen."""
        self._exiting.acquire()
        with suppress(OSError):
            sys.stdout.flush()
        if ranks.leads_node() if speaker is None else speaker == ranks.rank():
            report(message)
        # The store dies with node 0, so the others need time to read it.
        time.sleep(4 * POLL_SECONDS)
        os._exit(status)
