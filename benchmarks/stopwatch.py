"""Times a training job from inside its process. It needs only torch, so it runs in ms-swift's environment too."""

import json
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

READY_FILE, RESULT_FILE = "ready", "result.json"


def _resident_gib(field: str) -> float:
    """Not `ru_maxrss`, which a process inherits from its parent."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def time_job(train: Callable[[], list[float]], device: str, folder: Path) -> None:
    """`train` returns its losses. The clock runs from after the imports to the end of the last optimizer step."""
    step_ends: list[float] = []
    resident: list[float] = []

    def note_step(*_: object) -> None:
        if device != "cpu":
            torch.accelerator.synchronize()
        step_ends.append(time.perf_counter() - start)
        resident.append(_resident_gib("VmRSS"))

    register_optimizer_step_post_hook(note_step)
    (folder / READY_FILE).touch()
    input()  # until it is this job's turn
    start = time.perf_counter()
    losses = train()
    peak = _resident_gib("VmHWM") if device == "cpu" else getattr(torch, device).max_memory_allocated() / 2**30
    result = {"step_ends": step_ends, "resident_gib": resident, "peak_memory_gib": peak, "losses": losses}
    (folder / RESULT_FILE).write_text(json.dumps(result))
