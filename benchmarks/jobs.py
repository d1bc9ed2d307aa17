"""Runs one training job in a process of its own, with empty caches, and measures it."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from stopwatch import RESULT_FILE
from workload import LEARNING_RATE, Variant

SECONDS_BETWEEN_SAMPLES = 1


@dataclass(frozen=True)
class Job:
    workload: str
    recipe: str
    inputs: Path
    flags: tuple[str, ...]
    batch_size: int
    steps: int
    device: str
    dtype: str
    script: str = "with_tunebook.py"
    python: str = sys.executable
    variant: Variant = field(default_factory=Variant)
    lr: float = LEARNING_RATE


@dataclass(frozen=True)
class Result:
    losses: list[float]
    step_ends: list[float]  # in seconds since the imports
    resident_gib: list[float]  # after each step
    peak_memory_gib: float  # on a CPU, with what loader workers add


def run_job(job: Job) -> Result:
    with tempfile.TemporaryDirectory() as name:
        output = Path(name)
        described = json.dumps(asdict(job) | {"output": output}, default=str)
        caches = dict.fromkeys(("TUNEBOOK_CACHE", "HF_DATASETS_CACHE", "MODELSCOPE_CACHE"), str(output / "cache"))
        variables = os.environ | caches | {"HF_HUB_OFFLINE": "1", "USE_HF": "1"}
        # `Trainer` would spread over every GPU that it sees.
        variables["CUDA_VISIBLE_DEVICES"] = variables.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        command = [job.python, str(Path(__file__).parent / job.script), described]
        with (output / "log").open("w") as log:
            process = psutil.Popen(command, env=variables, stdout=log, stderr=subprocess.STDOUT)
            workers_gib = _wait_watching_workers(process)
        if process.wait():
            raise SystemExit(f"{(output / 'log').read_text()[-4000:]}\n{job.script} failed on {job.workload}")
        result = json.loads((output / RESULT_FILE).read_text())
    result["peak_memory_gib"] += workers_gib if job.device == "cpu" else 0
    return Result(**result)


def _wait_watching_workers(process: psutil.Popen) -> float:
    """The most memory that the process's children held beyond its own, in GiB."""
    most = 0
    while not psutil.wait_procs([process], SECONDS_BETWEEN_SAMPLES)[0]:
        with suppress(psutil.Error):
            if workers := process.children(recursive=True):
                own = process.memory_full_info()
                most = max(most, sum(worker.memory_full_info().pss for worker in workers) + own.pss - own.rss)
    return most / 2**30
