"""The process group, and small collectives that also work in a single process. Every rank must call each one."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tunebook.core.environment import launched_as_rank
from tunebook.core.hardware.device import process_group_backend

T = TypeVar("T")

# Ranks wait this long while rank 0 downloads or exports. A failed rank ends the job at once (see job.py).
COLLECTIVE_TIMEOUT = timedelta(hours=3)


def start_process_group(device: torch.device) -> None:
    """Joins torchrun's job, or forms a group of one. Does nothing if a group exists."""
    if dist.is_initialized():
        return
    alone: dict[str, Any] = {} if launched_as_rank() else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    # No `device_id`: torch would then make each mesh by splitting this group, which HCCL cannot do.
    dist.init_process_group(process_group_backend(device), timeout=COLLECTIVE_TIMEOUT, **alone)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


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
        dist.all_reduce(tensor)
    return tensor


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def on_main(function: Callable[[], T]) -> T:
    """Runs `function` on rank 0 alone, and returns its result on every rank."""
    result: Any = function() if is_main() else None
    return gather(result)[0]


def gather_by_index(results: dict[int, Any]) -> dict[int, Any]:
    """All ranks' results, keyed by sample index, in the dataset's order."""
    merged = {index: result for part in gather(results) for index, result in part.items()}
    return {index: merged[index] for index in sorted(merged)}
