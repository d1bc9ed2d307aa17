"""What the environment says about this process."""

import os
import sys
from pathlib import Path

# torch reads this once, as it starts. On a CPU it saves the page faults of each large tensor, and fragments less.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"} if Path("/sys/kernel/mm/transparent_hugepage").is_dir() else {}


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
