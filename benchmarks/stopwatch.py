"""Times a training job from inside its process. It needs only torch, so it runs in ms-swift's environment too."""

import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

READY_FILE, RESULT_FILE = "ready", "result.json"


def _resident_gib(field: str) -> float:
    """Not `ru_maxrss`, which a process inherits from its parent."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


# Takes a function to call once the model is loaded, and returns the lines of its log.
Train = Callable[[Callable[[], None]], Sequence[Mapping[str, Any]]]


def time_job(train: Train, device: str, folder: Path) -> None:
    """The clock runs from after the imports to the end of the last optimizer step."""
    result: dict[str, Any] = {"step_ends": [], "resident_gib": [], "peaks_gib": [], "load_seconds": None}

    def now() -> float:
        if device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    def peak() -> float:
        return _resident_gib("VmHWM") if device == "cpu" else getattr(torch, device).max_memory_allocated() / 2**30

    def note_step(*_: object) -> None:
        result["step_ends"].append(now())
        result["resident_gib"].append(_resident_gib("VmRSS"))
        result["peaks_gib"].append(peak())

    register_optimizer_step_post_hook(note_step)
    (folder / READY_FILE).touch()
    input()  # until it is this job's turn
    start = time.perf_counter()
    steps = [line for line in train(lambda: result.update(load_seconds=now())) if "loss" in line]
    result |= {
        "peak_memory_gib": peak(),
        "losses": [line["loss"] for line in steps],
        "gradient_norms": [line.get("grad_norm") for line in steps],
    }
    (folder / RESULT_FILE).write_text(json.dumps(result))
