"""What the environment says about this process."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

# torch reads this once, as it starts. On a CPU it saves the page faults of each large tensor, and fragments less.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"} if Path("/sys/kernel/mm/transparent_hugepage").is_dir() else {}

CUDA_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"  # torch 2.9 warns of this name, so it is set only where it has a use.
NVIDIA_DRIVER = Path("/dev/nvidiactl")


def allocator_settings() -> dict[str, str]:
    """Those that the user has left open. No two micro-batches have one size, which fragments a GPU's fixed segments."""
    has_gpu = NVIDIA_DRIVER.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    growing = {CUDA_ALLOCATOR: "expandable_segments:True"} if has_gpu and "PYTORCH_ALLOC_CONF" not in os.environ else {}
    return {name: value for name, value in (HUGE_PAGES | growing).items() if name not in os.environ}


def processor_vendor() -> str:
    """Empty off Linux, and on Arm."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        return "".join(re.findall(r"^vendor_id\s*: (\w+)", file.read(1024), re.MULTILINE)[:1])
    return ""


def launched_as_rank() -> bool:
    """Some schedulers set RANK to the number of the node. torchrun always sets LOCAL_RANK too."""
    return "RANK" in os.environ and "LOCAL_RANK" in os.environ


def is_main() -> bool:
    """Whether this is rank 0, or the only process. It does not import torch to find out."""
    distributed = sys.modules.get("torch.distributed")
    return not (distributed and distributed.is_initialized() and distributed.get_rank())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ranks_in_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
