"""One timed run of a recipe. The argument is a `Job` in JSON."""

import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from stopwatch import time_job
from tunebook.training import Run


def main() -> None:
    job = json.loads(sys.argv[1])
    inputs, output = Path(job["inputs"]), Path(job["output"])
    for name in job["variant"]["disabled"]:
        mock.patch(name).start()
    recipe = importlib.import_module(f"tunebook.recipes.{job['recipe']}.__main__")
    # Like the peers, it stops after the last step without saving.
    mock.patch.object(Run, "save_then_evaluate", lambda _, step, __: step == job["steps"]).start()
    settings = {
        "load": inputs / "model",
        "data-path": inputs / "data.jsonl",
        "save": output / "run",
        "device": "cpu" if job["device"] == "cpu" else f"{job['device']}:0",
        "dtype": job["dtype"],
        "global-batch-size": job["batch_size"],
        "train-iters": job["steps"],
        "lr": job["lr"],
        "lr-schedule": "constant",
        "warmup-ratio": 0,
        "weight-decay": 0,
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]

    def train(loaded: Callable[[], None]) -> list[dict[str, Any]]:
        start = Run.start

        def start_and_tell(*arguments: Any, **options: Any) -> int:
            steps_done = start(*arguments, **options)
            loaded()
            return steps_done

        mock.patch.object(Run, "start", start_and_tell).start()
        if status := recipe.main([*flags, "--no-shuffle", *job["flags"], *job["variant"]["flags"]]):
            sys.exit(status)
        return [*map(json.loads, (output / "run/metrics.jsonl").read_text().splitlines())]

    time_job(train, job["device"], output)


if __name__ == "__main__":
    main()
