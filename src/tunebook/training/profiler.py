"""A short trace of training steps."""

from pathlib import Path
from typing import Any

import torch

from tunebook.core import ascend
from tunebook.core.errors import log

TRACED_STEPS = 3


def start_profiler(folder: Path, device: torch.device, steps_left: int) -> Any:
    """Traces three steps after two of warm-up, or what a short run allows. Call `step()` after each, then `stop()`."""
    profiler: Any = ascend.import_torch_npu().profiler if device.type == "npu" else torch.profiler
    activities = [profiler.ProfilerActivity.CPU]
    if device.type in ("npu", "cuda"):
        activities.append(getattr(profiler.ProfilerActivity, device.type.upper()))
    warmup = min(2, steps_left - 1)
    trace = profiler.profile(
        activities=activities,
        schedule=profiler.schedule(wait=0, warmup=warmup, active=min(TRACED_STEPS, steps_left - warmup), repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(folder)),
        record_shapes=True,
    )
    trace.start()
    log.info("profiling into %s", folder)
    return trace
