"""Times a recipe against transformers.Trainer and ms-swift, and checks that their losses agree."""

import argparse
import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import functional

from catalogue import WORKLOADS
from jobs import Job, Result, run_job, run_jobs
from material import inputs_folder, real_data
from tunebook.core.device import resolve_device
from tunebook.core.dtype import DTYPES
from tunebook.core.files import digest, file_digest
from tunebook.core.seeds import seeded
from tunebook.hardware.products import onednn_product
from workload import Variant, Workload

SWIFT = "ms-swift==4.6.0"
SWIFT_ENVIRONMENT = Path(__file__).resolve().parent.parent / ".nox/ms-swift"
LOSS_TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2}  # relative, at every step
NORM_TOLERANCES = {"fp32": 1e-3, "bf16": 2e-1}  # wider, since rounding sends a few tokens to other experts
CONTENDERS = ("tunebook", "tunebook-tuned", "trainer-tuned", "trainer", "ms-swift")
ONE_PASS = Variant(flags=("--no-recompute", "--micro-batch-tokens", "16384"))  # The presets are for small devices.
REHEARSED_STEPS = 3
PEAK_SHAPES = (2048, 2048), (4096, 768)  # the rows, and the side of the weight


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
    """FLOP/s of the fastest large product, in any library that the host has for this dtype."""
    libraries: list[Callable[[torch.Tensor, torch.Tensor], Any]] = [functional.linear]
    if device.type == "cpu" and dtype == "fp32":
        libraries += [onednn_product] * torch.backends.mkldnn.is_available()
        libraries += [lambda rows, weight: rows.numpy() @ weight.numpy().T]
    rates = []
    for multiply, (count, width) in product(libraries, PEAK_SHAPES if device.type == "cpu" else [(8192, 8192)]):
        rows, weight = (torch.randn(size, width, device=device, dtype=DTYPES[dtype]) for size in (count, width))
        for _ in range(10):
            start = time.perf_counter()
            multiply(rows, weight)[0, 0].item()
            rates.append(2 * count * width**2 / (time.perf_counter() - start))
    return max(rates)


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return str(torch.get_device_module(device).get_device_name(device))
    described = re.search(
        r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.*)", Path("/proc/cpuinfo").read_text()
    )
    name = described.expand(r"\3, family \1, model \2") if described else platform.machine()
    return f"{name}, with {torch.backends.cpu.get_cpu_capability()}"


def dtypes_for(workload: Workload, options: argparse.Namespace) -> list[str]:
    if options.dtype:
        return [options.dtype]
    if options.rehearse or resolve_device(options.device).type != "cpu":
        return ["bf16"]
    features = {*Path("/proc/cpuinfo").read_text().split()}
    return ["fp32", "bf16"] if workload.real_size and features & {"avx512_bf16", "amx_bf16", "bf16"} else ["fp32"]


def contenders(ours: Job, workload: Workload, options: argparse.Namespace) -> dict[str, Job]:
    if options.techniques:
        return {"tunebook": ours} | {
            f"without {name}": replace(ours, variant=variant) for name, variant in workload.techniques.items()
        }
    default = Variant() if workload.on_accelerator else workload.default_on_cpu
    tuned = workload.tuned_on_accelerator if workload.on_accelerator else workload.tuned_on_cpu
    tuned = replace(tuned, cudnn_attention=False, huge_pages=True)
    if ours.dtype == "bf16" and workload.real_size:  # They keep the checkpoint's bf16.
        default, tuned = (replace(variant, trainer_config={}) for variant in (default, tuned))
    # Its first epoch is the one to compare, and a job of one step would start no loader worker.
    twice = replace(ours, steps=2 * ours.steps, flags=(*ours.flags, "--num-workers", "0"))
    jobs = {"tunebook": twice if workload.second_epoch else ours}
    if workload.on_accelerator and workload.real_size:
        jobs["tunebook-tuned"] = replace(ours, variant=ONE_PASS)
    jobs["trainer-tuned"] = replace(ours, script="with_trainer.py", variant=tuned)
    jobs["trainer"] = replace(ours, script="with_trainer.py", variant=default)
    if workload.recipe == "glm4v_moe" and options.swift and "ms-swift" in options.only:
        jobs["ms-swift"] = replace(ours, script="with_swift.py", python=swift_python())
    return jobs


def largest_difference(series: list[list[float]]) -> float:
    """Relative to the first series, at any step. A value that is not a number counts as infinitely far."""
    differences = [abs(found / first - 1) for each in series for found, first in zip(each, series[0], strict=True)]
    return math.inf if any(map(math.isnan, differences)) else max(differences, default=0.0)


def first_steps(result: Result, count: int) -> Result:
    if len(result.step_ends) == count:
        return result
    result = replace(result, peak_memory_gib=result.peaks_gib[count - 1])
    lists = ("losses", "gradient_norms", "step_ends", "resident_gib")
    return replace(result, **{name: getattr(result, name)[:count] for name in lists})


def second_epoch_speedup(result: Result, steps: int) -> float:
    """Over the first, which has so many steps."""
    middle = result.step_ends[steps - 1]
    return (middle - (result.load_seconds or 0)) / (result.step_ends[-1] - middle)


def summarise(rounds: list[Result], workload: Workload, seconds_at_peak: float) -> dict[str, Any]:
    """At the real sizes only the steps count. The small workloads are timed whole, since some of them fill a cache."""
    steps = len(rounds[0].step_ends)
    warm_up = steps // 3 if workload.on_accelerator and workload.accelerator_samples else 0
    timed_share = 1 - warm_up / steps
    bounds = [[(result.load_seconds or 0) if workload.real_size else 0, *result.step_ends] for result in rounds]
    times = [each[-1] - each[warm_up] for each in bounds]
    seconds, samples = statistics.median(times), timed_share * workload.samples * workload.epochs
    loads = [result.load_seconds for result in rounds if result.load_seconds]
    # Without the start, which fades in a long run.
    later_steps = [b - a for result in rounds for a, b in pairwise(result.step_ends)]
    return {
        "samples_per_s": samples / seconds,
        "sample_seconds": seconds / samples,
        "seconds": times,
        "load_seconds": statistics.median(loads) if loads else None,
        "step_seconds": statistics.median(later_steps or times),
        "spread": (max(times) - min(times)) / seconds,
        "peak_memory_gib": statistics.median(result.peak_memory_gib for result in rounds),
        "matmul_share": timed_share * seconds_at_peak / seconds,
        "losses": rounds[0].losses,
        "gradient_norms": rounds[0].gradient_norms,
    }


def run_rounds(jobs: dict[str, Job], count: int, workload: Workload, kept: dict[str, Path]) -> None:
    """Writes each contender's results to its file as they come, so that a later failure does not lose them."""
    results: dict[str, list[Result]] = {name: [] for name in jobs}
    for number in range(1, count + 1):
        # At the real sizes there is no memory to spare for processes that wait.
        together = {} if workload.real_size else run_jobs(jobs)
        for name, job in jobs.items():
            results[name].append(result := together.get(name) or run_job(job))
            kept[name].write_text(json.dumps([*map(asdict, results[name])]))
            print(f"{job.workload}, round {number}: {name} took {result.step_ends[-1]:.1f} s", flush=True)


def describe(name: str, row: dict[str, Any]) -> str:
    parts = [
        f"{row['samples_per_s']:7.2f} samples/s",
        f"{row['sample_seconds']:.3g} s a sample",
        f"spread {row['spread']:3.0%}",
        f"{row['step_seconds']:.3f} s a step",
        *([f"{row['load_seconds']:.1f} s to load"] if row["load_seconds"] else []),
        f"{row['matmul_share']:3.0%} of peak",
        f"{row['peak_memory_gib']:5.2f} GiB",
    ]
    ratios = "; tunebook: {speedup:.2f}x the speed, {memory_ratio:.2f}x the memory" * ("speedup" in row)
    return f"  {name:<28} {', '.join(parts)}{ratios.format(**row)}{' (an earlier run)' * row['earlier_run']}"


def measure(key: str, dtype: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    device = resolve_device("cpu" if options.rehearse else options.device)
    workload = replace(
        WORKLOADS[key],
        on_accelerator=options.rehearse or device.type != "cpu",
        shrunken=options.rehearse or options.shrink,
    )
    if workload.on_accelerator and workload.accelerator_samples:
        rehearsed = REHEARSED_STEPS * workload.batch_size
        workload = replace(workload, samples=rehearsed if options.rehearse else workload.accelerator_samples)
        workload = replace(workload, second_epoch=False)
    workload = replace(workload, samples=workload.samples * options.scale)
    with seeded("benchmark"):
        flops = workload.prepare(folder, workload)
    steps = workload.epochs * math.ceil(workload.samples / workload.batch_size)
    ours = Job(key, workload.recipe, folder, workload.flags, workload.batch_size, steps, device.type, dtype)
    jobs, peak = contenders(ours, workload, options), matmul_peak(device, dtype)
    chosen = {name: job for name, job in jobs.items() if name in options.only or options.techniques}

    # The results of an earlier run of the very same job stand in for a contender that --only leaves out.
    inputs = [file_digest(folder / name) for name in ("data.jsonl", "model/config.json")]
    kept = {name: folder / f"result-{digest(inputs, repr(job))}.json" for name, job in jobs.items()}
    run_rounds(chosen, options.rounds or (1 if workload.real_size else 3), workload, kept)
    rounds = {
        name: [Result(**result) for result in json.loads(path.read_text())]
        for name, path in kept.items()
        if path.exists()
    }
    if not rounds:
        raise SystemExit(f"{key} has only these contenders: {', '.join(jobs)}")
    repeated = [result for result in rounds.get("tunebook", []) if len(result.step_ends) > steps]
    second_epoch = statistics.median(second_epoch_speedup(result, steps) for result in repeated) if repeated else None
    rounds = {name: [first_steps(result, steps) for result in results] for name, results in rounds.items()}
    compared = [result for results in rounds.values() for result in results]
    if workload.exact:
        names = [] if options.techniques else [name for name in ("tunebook", "trainer") if name in chosen]
        exact: dict[str, Job] = {name: replace(jobs[name], variant=workload.exact, steps=2) for name in names}
        compared = [*run_jobs(exact).values()]
    loss_difference = largest_difference([result.losses for result in compared])
    norm_difference = largest_difference([result.gradient_norms for result in compared if workload.real_size])

    peak = max(peak, matmul_peak(device, dtype))
    rows = {name: summarise(results, workload, flops / peak) for name, results in rounds.items()}
    samples = workload.samples * workload.epochs
    print(f"{key} in {dtype}, on {device_name(device)}")
    print(f"  {flops / samples / 1e9:.0f} GFLOP a sample, and a matmul peak of {peak / 1e9:.0f} GFLOP/s")
    for name, row in rows.items():
        row["earlier_run"] = name not in chosen
        if "tunebook" in rows:
            row["speedup"] = rows["tunebook"]["samples_per_s"] / row["samples_per_s"]
            row["memory_ratio"] = rows["tunebook"]["peak_memory_gib"] / row["peak_memory_gib"]
        print(describe(name, row))
    if second_epoch:
        print(f"  tunebook's second epoch has {second_epoch:.2f}x the speed of its first")
    norms = f", and the gradient norms by {norm_difference:.0e}" * workload.real_size
    print(f"  the losses differ by {loss_difference:.0e}{norms}", flush=True)
    return {
        "speedup": rows.get("trainer", {}).get("speedup"),
        "memory_ratio": rows.get("trainer", {}).get("memory_ratio"),
        "second_epoch_speedup": second_epoch,
        "contenders": rows,
        "loss_difference": loss_difference,
        "gradient_norm_difference": norm_difference if workload.real_size else None,
        "agrees": loss_difference <= LOSS_TOLERANCES[dtype] and norm_difference <= NORM_TOLERANCES[dtype],
        "samples": samples,
        "needed_flops": flops,
        "shrunken": workload.shrunken and workload.real_size,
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
    parser.add_argument("--rounds", type=int, help="default: 1 at the real sizes, else 3")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="run only these contenders")
    parser.add_argument("--inputs", type=Path, help="keep one workload's inputs and results here, and use them again")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the samples; small workloads need 20 on a GPU")
    parser.add_argument("--device", help="default: the one that training would take")
    parser.add_argument("--dtype", choices=LOSS_TOLERANCES, help="default on a CPU: fp32, and bf16 where it has that")
    parser.add_argument("--no-swift", dest="swift", action="store_false", help="leave out ms-swift, and its install")
    parser.add_argument("--techniques", action="store_true", help="instead of the peers, turn off each technique")
    parser.add_argument("--shrink", action="store_true", help="a small model in place of one of the real size")
    parser.add_argument("--rehearse", action="store_true", help="an accelerator's job on the CPU, shrunken and short")
    options = parser.parse_args()
    keys = [key for key, workload in WORKLOADS.items() if {key, workload.recipe} & set(options.names)]
    if options.inputs and len(keys) > 1:
        parser.error(f"--inputs is for one workload, not {', '.join(keys)}")
    if options.scale < 1 or (options.rounds is not None and options.rounds < 1):
        parser.error("--rounds and --scale must be at least 1")
    transformers.logging.disable_progress_bar()

    figures = {}
    for key in keys:
        with inputs_folder(options.inputs, key) as folder:
            for number, dtype in enumerate(dtypes_for(WORKLOADS[key], options)):
                figures[f"{key}-{dtype}" if number else key] = measure(key, dtype, folder, options)
                if options.json:
                    options.json.write_text(json.dumps(figures, indent=2) + "\n")
    # Last, so that the figures of a long run are there to look at.
    if differing := [key for key in figures if not figures[key]["agrees"]]:
        raise SystemExit(f"the contenders did not compute the same in {', '.join(differing)}")


if __name__ == "__main__":
    main()
