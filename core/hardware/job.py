"""Runs one rank of a job. When any rank fails, all end promptly, with that rank's message and status."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist
import transformers

from tunebook.core.environment import launched_as_rank
from tunebook.core.errors import RunError, Terminated
from tunebook.core.hardware import ranks
from tunebook.core.hardware.device import activate_device, resolve_device

FAILURE_KEY = "tunebook/failure"
POLL_SECONDS = 0.25


def run_job(work: Callable[[], None], requested_device: str | None) -> int:
    """Returns the exit status. A process group that was there before stays."""
    device = resolve_device(requested_device)
    activate_device(device)
    # transformers draws its own bars on every rank, and into log files.
    transformers.logging.disable_progress_bar()
    had_group = dist.is_initialized()
    if launched_as_rank():
        ranks.start_process_group(device)
    watch = _FailureWatch() if ranks.world_size() > 1 else None
    try:
        work()
        ranks.barrier()
    except (Exception, KeyboardInterrupt) as error:
        status, message = _describe(error)
        if watch:
            watch.fail(status, message)
        print(message, file=sys.stderr)
        return status
    finally:
        if watch:
            watch.stop()
        if dist.is_initialized() and not had_group:
            dist.destroy_process_group()
    return 0


def _describe(error: BaseException) -> tuple[int, str]:
    if isinstance(error, Terminated):
        return error.status, str(error)
    if isinstance(error, RunError):
        return error.status, f"error: {error}"
    if isinstance(error, KeyboardInterrupt):
        return 130, "interrupted"
    if isinstance(error, OSError) and error.strerror:
        return 1, f"error: {error.strerror}" + (f": {error.filename}" if error.filename else "")
    where = f"rank {ranks.rank()} failed:\n" if ranks.world_size() > 1 else ""
    return 1, where + "".join(traceback.format_exception(error)).rstrip()


class _FailureWatch:
    """Polls the job's store from a thread, since the main thread may be stuck in a collective."""

    def __init__(self) -> None:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=60))
        self._exiting = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def fail(self, status: int, message: str) -> NoReturn:
        """The first failure wins: later ones are usually its echo, such as a closed connection."""
        try:
            status, message = json.loads(self._store.compare_set(FAILURE_KEY, "", json.dumps([status, message])))
        finally:
            self._exit(status, message)

    def _poll(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            try:
                if self._store.check([FAILURE_KEY]):
                    self._exit(*json.loads(self._store.get(FAILURE_KEY)))
            except dist.DistError:
                if not self._stopped.wait(4 * POLL_SECONDS):
                    self._exit(1, "error: lost contact with the launcher on node 0")

    def _exit(self, status: int, message: str) -> NoReturn:
        self._exiting.acquire()
        sys.stdout.flush()
        if ranks.leads_node():
            print(message, file=sys.stderr, flush=True)
        # The store dies with node 0, so the others need time to read it.
        time.sleep(4 * POLL_SECONDS)
        os._exit(status)
