"""The process group, and small collectives that also work in a single process. Every rank must call each one."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tunebook.core.errors import as_run_error, on_every_rank
from tunebook.core.shards import from_each_rank
from tunebook.environment import is_main, launched_as_rank
from tunebook.hardware.network import choose_interface
from tunebook.hardware.stalls import expecting_progress, mark_progress
from tunebook.signals import stop_signal, stopped_by

T = TypeVar("T")

# Longer than any download or export. A failed or frozen rank ends the job much sooner (see job.py).
COLLECTIVE_TIMEOUT = timedelta(hours=24)
HCCL_MOST_SECONDS = 17_340  # It ignores the group's time-out.

_thread = threading.local()


def process_group_backend(device: torch.device) -> str:
    """Always with gloo: Python objects and checkpoint plans travel on the CPU."""
    return {"npu": "cpu:gloo,npu:hccl", "cuda": "cpu:gloo,cuda:nccl"}.get(device.type, "gloo")


def start_process_group(device: torch.device) -> None:
    """Joins torchrun's job, or forms a group of one. Does nothing if a group exists."""
    if dist.is_initialized():
        return
    store, number, count = dist.HashStore(), 0, 1
    if launched_as_rank():
        store, number, count = next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))
        store.set_timeout(COLLECTIVE_TIMEOUT)
        choose_interface(store, number, count)
    if device.type == "npu":
        os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(HCCL_MOST_SECONDS))
    # No `device_id`: torch would then make each mesh by splitting this group, which HCCL cannot do.
    dist.init_process_group(
        process_group_backend(device), timeout=COLLECTIVE_TIMEOUT, store=store, rank=number, world_size=count
    )


def lengthen_timeout(made_by_torch: dist.ProcessGroup) -> None:
    """A mesh's groups get torch's default of 10 or 30 minutes, whatever the first group has."""
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # before torch 2.14
    if dist.get_backend(made_by_torch) != "fake" and "hccl" not in dist.get_backend(made_by_torch):
        set_timeout(COLLECTIVE_TIMEOUT, made_by_torch)


def background_thread() -> ThreadPoolExecutor:
    """In it, this module's collectives use a group of their own. Every rank must give it the same jobs in order."""
    own = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT) if world_size() > 1 else None
    return ThreadPoolExecutor(1, initializer=lambda: setattr(_thread, "group", own))


def group() -> Any:
    """For this thread's next collective. None is the default group."""
    if not hasattr(_thread, "group"):
        mark_progress()
    return getattr(_thread, "group", None)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def leads_node() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def barrier() -> None:
    # On the CPU, so that a long wait does not trip an accelerator's watchdog.
    sum_over_ranks(torch.zeros(1))


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    """Sums in place."""
    if tensor.dtype == torch.float64:
        raise TypeError("Ascend's collectives have no fp64; use `gather`")
    if world_size() > 1:
        dist.all_reduce(tensor, group=group())
    return tensor


def least(number: int) -> int:
    tensor = torch.tensor(number)
    if world_size() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MIN, group=group())
    return int(tensor)


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank, in rank order."""
    return from_each_rank(value, group() if world_size() > 1 else None)


def on_main(function: Callable[[], T]) -> T:
    """Runs `function` on rank 0 alone, and returns its result on every rank."""
    with nullcontext() if hasattr(_thread, "group") else expecting_progress(False):
        result: Any = function() if is_main() else None
        return gather(result)[0]


def together(work: Callable[[], T], takes_part: bool = True) -> list[T]:
    """The results of the ranks that take part. A failure on one is raised on all, so that they stay in step."""
    try:
        outcome: tuple[list[T], Any] = [work()] if takes_part else [], None
    except Exception as error:
        outcome = [], as_run_error(error)
    outcomes = gather(outcome)
    if failure := next((failure for _, failure in outcomes if failure), None):
        raise on_every_rank(failure)
    return [result for results, _ in outcomes for result in results]


def stop_if_asked() -> None:
    """Raises on every rank if any has caught a signal."""
    number = torch.tensor(int(stop_signal()))
    if world_size() > 1:
        dist.all_reduce(number, dist.ReduceOp.MAX, group=group())
    if number:
        raise stopped_by(int(number))


def gather_by_index(results: dict[int, Any]) -> dict[int, Any]:
    """All ranks' results, keyed by sample index, in the dataset's order."""
    merged = {index: result for part in gather(results) for index, result in part.items()}
    return {index: merged[index] for index in sorted(merged)}
