"""Runs training jobs, each in a process of its own with empty caches, and measures them."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from stopwatch import READY_FILE, RESULT_FILE
from tunebook.environment import HUGE_PAGES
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
    cache: Path | None = None  # instead of an empty one


@dataclass(frozen=True)
class Result:
    losses: list[float]
    gradient_norms: list[float]
    load_seconds: float | None  # ms-swift does not tell
    step_ends: list[float]  # in seconds since the imports
    resident_gib: list[float]  # after each step
    peak_memory_gib: float  # on a CPU, with what loader workers add
    peaks_gib: list[float] = field(default_factory=list)  # until each step's end, without those


def run_jobs(jobs: Mapping[str, Job]) -> dict[str, Result]:
    """They import side by side, and then train one at a time."""
    with ExitStack() as stack:
        started = {name: stack.enter_context(_started(job)) for name, job in jobs.items()}
        for process, output in started.values():
            while process.poll() is None and not (output / READY_FILE).exists():
                time.sleep(0.1)
        return {name: _train(job, *started[name]) for name, job in jobs.items()}


def run_job(job: Job) -> Result:
    return run_jobs({"": job})[""]


def environment(folder: Path) -> dict[str, str]:
    """Variables for a process with empty caches in `folder`."""
    caches = ("TUNEBOOK_CACHE", "HF_DATASETS_CACHE", "MODELSCOPE_CACHE")
    variables = os.environ | dict.fromkeys(caches, str(folder / "cache"))
    # `Trainer` would spread over every GPU that it sees.
    variables["CUDA_VISIBLE_DEVICES"] = variables.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return variables


@contextmanager
def _started(job: Job) -> Iterator[tuple[psutil.Popen, Path]]:
    with tempfile.TemporaryDirectory() as name:
        output = Path(name)
        described = json.dumps(asdict(job) | {"output": output}, default=str)
        variables = environment(output)
        if job.cache:
            variables["TUNEBOOK_CACHE"] = str(job.cache)
        # The recipes set this themselves, but here torch is imported first.
        if job.variant.huge_pages or job.script == "with_tunebook.py":
            variables |= HUGE_PAGES
        if job.script == "with_swift.py":
            variables |= {"HF_HUB_OFFLINE": "1", "USE_HF": "1"}
        command = [job.python, str(Path(__file__).parent / job.script), described]
        with (output / "log").open("w") as log:
            process = psutil.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0)
        try:
            yield process, output
        finally:
            if process.poll() is None:
                process.kill()


def _train(job: Job, process: psutil.Popen, output: Path) -> Result:
    with suppress(BrokenPipeError):
        process.stdin.write(b"\n")
    workers_gib = 0.0
    while not psutil.wait_procs([process], SECONDS_BETWEEN_SAMPLES)[0]:
        with suppress(psutil.Error, OSError, ValueError):  # a process has just ended
            workers_gib = max(workers_gib, _added_by_workers_gib(process) if job.device == "cpu" else 0)
    if process.wait() or not (output / RESULT_FILE).exists():
        raise SystemExit(
            f"{(output / 'log').read_text()[-4000:]}\n{job.script} failed on {job.workload}: {process.wait()}"
        )
    result = json.loads((output / RESULT_FILE).read_text())
    return Result(**result | {"peak_memory_gib": result["peak_memory_gib"] + workers_gib})


def _added_by_workers_gib(process: psutil.Popen) -> float:
    """What the process and its children hold together, less what it holds itself. Mapped files do not count."""

    def read(pid: int, file: str, prefix: str) -> int:
        anonymous, shared = re.findall(rf"{prefix}(?:Anon|Shmem):\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text())
        return int(anonymous) + int(shared)

    if not (workers := process.children(recursive=True)):
        return 0
    together = sum(read(member.pid, "smaps_rollup", "Pss_") for member in [process, *workers])
    return (together - read(process.pid, "status", "Rss")) / 2**20
