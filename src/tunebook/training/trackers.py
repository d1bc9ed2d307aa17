"""Experiment trackers, through accelerate's adapters."""

import importlib.util
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError


def require_trackers(names: Sequence[str]) -> None:
    """accelerate would drop a missing one silently."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"--report-to {name} needs its package: pip install {name}")


def start_trackers(names: Sequence[str], folder: Path, settings: Mapping[str, Any]) -> list[Any]:
    """Call this on rank 0 alone. Each tracker has `log(values, step)` and `finish()`."""
    if not names:
        return []
    from accelerate import PartialState, tracking

    PartialState()  # accelerate's trackers log through it
    builders = {
        "tensorboard": lambda: tracking.TensorBoardTracker("tensorboard", folder),
        "wandb": lambda: tracking.WandBTracker("tunebook", name=folder.name, dir=str(folder)),
        "swanlab": lambda: tracking.SwanLabTracker(
            "tunebook", experiment_name=folder.name, logdir=str(folder / "swanlab")
        ),
    }
    scalars = {
        name: value if isinstance(value, bool | int | float | str) else json.dumps(value, default=str)
        for name, value in settings.items()
    }
    trackers = [builders[name]() for name in names]
    for tracker in trackers:
        tracker.start()
        tracker.store_init_configuration(scalars)
    return trackers
