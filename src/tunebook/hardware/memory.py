"""A device's memory: how much it has, how much was used, and copying to it."""

import os
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from tunebook.environment import ranks_in_node

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

tracing_an_accelerator = threading.Event()


def runs_on_cpu(tensor: torch.Tensor) -> bool:
    """For code that takes another path on a CPU. The tensors that `plan` traces may stand for an accelerator's."""
    return tensor.is_cpu and not tracing_an_accelerator.is_set()


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from the host that does not wait for the device's earlier work."""
    if tracing_an_accelerator.is_set():
        return tensor.clone()
    if tensor.is_cpu and device.type in ("npu", "cuda"):
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def start_copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """It does not wait for the device. Call `wait_for` before reading the result."""
    return tensor.to("cpu", non_blocking=True) if tensor.device.type in ("npu", "cuda") else tensor


def wait_for(device: torch.device) -> None:
    if device.type in ("npu", "cuda"):
        getattr(torch, device.type).synchronize(device)


def peak_memory_gib(device: torch.device) -> float:
    """The most that this rank has held on an accelerator, or its peak resident memory on CPU."""
    if device.type in ("npu", "cuda"):
        return float(getattr(torch, device.type).max_memory_allocated(device)) / 2**30
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**30


def memory_bytes(device: torch.device) -> int:
    """All that this rank may use. On CPU, the ranks of a node share the host's."""
    if device.type in ("npu", "cuda"):
        return int(getattr(torch, device.type).get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // ranks_in_node()


def free_bytes(device: torch.device) -> int:
    """What this rank can still allocate, with what its allocator holds unused."""
    if device.type in ("npu", "cuda"):
        module = getattr(torch, device.type)
        return int(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))
    return min([psutil.virtual_memory().available, *_room_in_cgroups()]) // ranks_in_node()


def _room_in_cgroups() -> Iterator[int]:
    """A container or a scheduler may allow less than the host has. Cached files would make way."""
    with suppress(OSError, StopIteration):
        own = next(line[4:] for line in OWN_CGROUPS.read_text().splitlines() if line.startswith("0::"))
        for group in (Path(own), *Path(own).parents):
            with suppress(OSError, ValueError):  # It has no limit.
                used = dict(map(str.split, (CGROUPS / group / "memory.stat").read_text().splitlines()))
                yield max(0, int((CGROUPS / group / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
