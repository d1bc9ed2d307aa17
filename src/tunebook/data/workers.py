"""Processes that load steps ahead of the one in training, and that check a large file before it."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from tunebook.core.errors import RunError, as_run_error
from tunebook.data import shared_memory
from tunebook.environment import ranks_in_node, usable_cores
from tunebook.settings.common import BatchSettings, Settings

T = TypeVar("T")

STEPS_PER_WORKER = 2  # Each holds so many in shared memory.
MOST_CHECKING = 8


def load_ahead(by_step: Any, steps: range, config: BatchSettings, device: torch.device) -> Iterator[Any]:
    """Yields `by_step[step]` for each step. With --num-workers left open, there is one for each spare core."""
    if (workers := config.num_workers) is None:
        spare = usable_cores() // ranks_in_node() - 1
        workers = max(1, min(spare, config.most_default_workers))
    if not workers or len(steps) < 2:
        return (by_step[step] for step in steps)
    loader = DataLoader(
        by_step,
        batch_size=None,
        sampler=steps,
        collate_fn=shared_memory.wrap,
        num_workers=workers,
        prefetch_factor=STEPS_PER_WORKER,
        pin_memory=device.type in ("npu", "cuda"),
        multiprocessing_context="fork",  # Forked workers inherit the open files and the processor.
        worker_init_fn=_leave_signals_to_parent,
    )
    return _results(loader, lambda wrapped: shared_memory.unwrap(*wrapped))


def on_all_cores(work: Callable[[Any], T], parts: Sequence[Any], config: Settings) -> Iterator[T]:
    """Yields `work(part)` for each part, in order. `--num-workers 0` keeps it in this process."""
    workers = min(usable_cores() // ranks_in_node(), MOST_CHECKING, len(parts))
    if workers < 2 or (isinstance(config, BatchSettings) and config.num_workers == 0):
        yield from map(work, parts)
        return

    def outcome(part: Any) -> T | RunError:
        try:
            return work(part)
        except Exception as error:  # torch would turn it into a traceback.
            return as_run_error(error)

    options: dict[str, Any] = {"multiprocessing_context": "fork", "worker_init_fn": _leave_signals_to_parent}
    options["generator"] = torch.Generator()  # Otherwise it draws from the job's.
    loader = DataLoader(parts, batch_size=None, collate_fn=outcome, num_workers=workers, **options)  # type: ignore[arg-type, var-annotated]
    for result in _results(loader):
        if isinstance(result, RunError):
            raise result
        yield result


def _results(loader: DataLoader[Any], unwrap: Callable[[Any], Any] = lambda result: result) -> Iterator[Any]:
    started = iter(loader)
    if threading.current_thread() is threading.main_thread():
        # torch would report a worker's death by raising at once, even in the middle of an update.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield from map(unwrap, started)
    except (RuntimeError, ConnectionError, EOFError, FileNotFoundError) as error:  # The last three while it is dying.
        if isinstance(error, RuntimeError) and "exited unexpectedly" not in str(error):
            raise
        raise RunError(
            "a loader worker was killed, most likely for lack of memory. Try a lower --num-workers"
        ) from None


def _leave_signals_to_parent(_worker: int) -> None:
    """Schedulers signal every process of a job, and the rank needs its workers until it has saved."""

    def wait_for_parents_signal() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait_for_parents_signal, daemon=True).start()
