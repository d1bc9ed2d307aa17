"""Times a recipe against transformers.Trainer and ms-swift, in alternation, and checks that their losses agree."""

import argparse
import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers

from catalogue import WORKLOADS
from jobs import Job, Result, run_jobs
from material import real_data
from tunebook.core.hardware.device import resolve_device
from tunebook.core.seeds import seeded
from workload import Variant, Workload

SWIFT = "ms-swift==4.6.0"
SWIFT_ENVIRONMENT = Path(__file__).resolve().parent.parent / ".nox/ms-swift"
LOSS_TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2}  # relative, at every step


def swift_python() -> str:
    """ms-swift pins older libraries, so it gets an environment of its own, with the same torch."""
    python, stamp = SWIFT_ENVIRONMENT / "bin/python", SWIFT_ENVIRONMENT / SWIFT
    if not stamp.exists():
        print(f"installing {SWIFT} into {SWIFT_ENVIRONMENT}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", SWIFT_ENVIRONMENT], check=True)
        same_torch = f"torch=={torch.__version__.partition('+')[0]}"
        subprocess.run([python, "-m", "pip", "install", "--quiet", SWIFT, same_torch, "torchvision"], check=True)
        stamp.touch()
    return str(python)


def matmul_peak(device: torch.device, dtype: str) -> float:
    """FLOP/s of the fastest of some large products."""
    side = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=device, dtype=torch.float32 if dtype == "fp32" else torch.bfloat16)
    times = []
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return str(torch.get_device_module(device).get_device_name(device))
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()


def contenders(ours: Job, workload: Workload, options: argparse.Namespace) -> dict[str, Job]:
    if options.techniques:
        return {"tunebook": ours} | {
            f"without {name}": replace(ours, variant=variant) for name, variant in workload.techniques.items()
        }
    trainer = replace(ours, script="with_trainer.py")
    arguments = workload.tuned_on_cpu if ours.device == "cpu" else workload.tuned_on_accelerator
    tuned = Variant(trainer_arguments=arguments, cudnn_attention=False)
    jobs = {"tunebook": ours, "trainer": trainer, "trainer-tuned": replace(trainer, variant=tuned)}
    if workload.recipe == "glm4v_moe" and options.swift:
        jobs["ms-swift"] = replace(ours, script="with_swift.py", python=swift_python())
    return jobs


def require_same_losses(results: dict[str, Result], dtype: str) -> float:
    """Returns the largest relative difference from tunebook's."""
    expected, largest = results["tunebook"].losses, 0.0
    for name, result in results.items():
        differences = [abs(found / ours - 1) for found, ours in zip(result.losses, expected, strict=True)]
        if not all(difference <= LOSS_TOLERANCES[dtype] for difference in differences):
            raise SystemExit(f"the losses differ: {name} has {result.losses}, and tunebook {expected}")
        largest = max(largest, *differences)
    return largest


def summarise(rounds: list[Result], samples: int, seconds_at_peak: float) -> dict[str, Any]:
    times = [result.step_ends[-1] for result in rounds]
    seconds = statistics.median(times)
    return {
        "samples_per_s": samples / seconds,
        "seconds": times,
        # Without the start, which fades in a long run.
        "step_seconds": statistics.median(b - a for result in rounds for a, b in pairwise(result.step_ends)),
        "spread": (max(times) - min(times)) / seconds,
        "peak_memory_gib": statistics.median(result.peak_memory_gib for result in rounds),
        "matmul_share": seconds_at_peak / seconds,
    }


def measure(key: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    workload, device = WORKLOADS[key], resolve_device(options.device)
    workload = replace(workload, samples=workload.samples * options.scale)
    dtype = "fp32" if device.type == "cpu" else "bf16"
    with seeded("benchmark"):
        flops = workload.prepare(folder, workload)
    steps = workload.epochs * math.ceil(workload.samples / workload.batch_size)
    ours = Job(key, workload.recipe, folder, workload.flags, workload.batch_size, steps, device.type, dtype)
    jobs, peak = contenders(ours, workload, options), matmul_peak(device, dtype)

    difference = 0.0
    if workload.exact and not options.techniques:
        exact = {name: replace(jobs[name], variant=workload.exact, steps=2) for name in ("tunebook", "trainer")}
        difference = require_same_losses(run_jobs(exact), dtype)
    rounds = []
    for number in range(1, options.rounds + 1):
        rounds.append(results := run_jobs(jobs))
        print(f"{key}, round {number}:", *(f"{n} {r.step_ends[-1]:.1f} s;" for n, r in results.items()), flush=True)
        if not workload.exact:
            difference = max(difference, require_same_losses(results, dtype))

    samples = workload.samples * workload.epochs
    rows = {name: summarise([results[name] for results in rounds], samples, flops / peak) for name in jobs}
    speedups = {name: rows["tunebook"]["samples_per_s"] / row["samples_per_s"] for name, row in rows.items()}
    memory = {name: rows["tunebook"]["peak_memory_gib"] / row["peak_memory_gib"] for name, row in rows.items()}
    for name, row in rows.items():
        print(
            f"  {name:<36} {row['samples_per_s']:7.2f} samples/s, spread {row['spread']:3.0%}, "
            f"{row['step_seconds']:.3f} s a step, {row['matmul_share']:3.0%} of peak, "
            f"{row['peak_memory_gib']:5.2f} GiB; "
            f"tunebook: {speedups[name]:.2f}x the speed, {memory[name]:.2f}x the memory",
            flush=True,
        )
    return {
        "speedup": speedups.get("trainer"),
        "memory_ratio": memory.get("trainer"),
        "contenders": {
            name: row | {"speedup": speedups[name], "memory_ratio": memory[name]} for name, row in rows.items()
        },
        "loss_difference": difference,
        "samples": samples,
        "data": "real" if real_data() else "generated",
        "machine": {
            "device": device_name(device),
            "dtype": dtype,
            "cores": os.cpu_count(),
            "matmul_gflops": peak / 1e9,
        },
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        },
    }


def main() -> None:
    recipes = sorted({workload.recipe for workload in WORKLOADS.values()})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*recipes, *WORKLOADS], help="recipes, or single workloads")
    parser.add_argument("--json", type=Path, help="write the figures here")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the samples; an accelerator needs 20 or more")
    parser.add_argument("--device", help="default: the one that training would take")
    parser.add_argument("--no-swift", dest="swift", action="store_false", help="leave out ms-swift, and its install")
    parser.add_argument("--techniques", action="store_true", help="instead of the peers, turn off each technique")
    options = parser.parse_args()
    if min(options.rounds, options.scale) < 1:
        parser.error("--rounds and --scale must be at least 1")
    transformers.logging.disable_progress_bar()

    figures = {}
    for key in (key for key, workload in WORKLOADS.items() if {key, workload.recipe} & set(options.names)):
        with tempfile.TemporaryDirectory() as folder:
            figures[key] = measure(key, Path(folder), options)
        if options.json:
            options.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
