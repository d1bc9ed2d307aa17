"""Trains presets at the real sizes, on random weights, and compares their memory with what `plan` says."""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from torch.profiler import ProfilerActivity, profile

import glm
import ocr
from jobs import environment
from material import inputs_folder, receipt_lines, receipts, write_rows
from real_size import draw_when_read, write_hollow_model
from tunebook.core.device import resolve_device
from tunebook.environment import HUGE_PAGES
from tunebook.hardware.memory import peak_memory_gib
from tunebook.training.metrics import read_metrics
from tunebook.training.step import TrainStep

GIB = 2**30
STEPS = 4
DRIVER_GIB = 0.5  # of a device's memory, which torch's allocator cannot have


@dataclass(frozen=True)
class Case:
    model: str
    preset: str
    device_gib: int  # On a larger GPU, the run is held to this.
    flags: tuple[str, ...] = ()


CASES = {
    "ocr-qlora": Case("ocr", "qlora", 6),
    "ocr-lora": Case("ocr", "lora", 12),
    "ocr-full": Case("ocr", "full", 80),
    "glm-qlora": Case("glm", "qlora", 80, ("--global-batch-size", "4")),
    "flash": Case("flash", "flash", 32, ("--global-batch-size", "8")),
    "flash-qlora": Case("flash", "flash", 16, ("--global-batch-size", "8", "--quantize", "nf4")),
}


def write_inputs(model: str, folder: Path, options: argparse.Namespace) -> None:
    """Whole receipts, or on a CPU their lines; and for GLM, conversations of about 2,000 tokens about them."""
    if model == "ocr":
        ocr.write_model(folder, shrunken=options.shrink)
        rows = (receipt_lines if options.device == "cpu" else receipts)(8 * STEPS, folder)
        write_rows(folder / "data.jsonl", rows)
    else:
        pages = receipts(8 * STEPS, folder)
        processor = glm.learn_processor(pages)
        write_hollow_model(
            glm.whole_config(processor, dense=model == "flash", shrunken=options.shrink), folder / "model"
        )
        processor.save_pretrained(folder / "model")
        rows = glm.write_conversations(folder, processor, pages, [2260] * len(pages))
    write_rows(folder / "test.jsonl", rows[:2])


def profile_last_step(figures: dict[str, float]) -> None:
    """A CPU's allocator keeps no peak of its own, so the profiler follows it. That step is not timed."""
    plain = TrainStep.__call__

    def step(self: TrainStep, batch: Any, loss_sum: Any) -> dict[str, Any]:
        if batch.step < self.total_steps:
            return plain(self, batch, loss_sum)
        figures["process_gib"] = peak_memory_gib(self.device)
        held = [*self.model.parameters(), *(each for state in self.optimizer.state.values() for each in state.values())]
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            metrics = plain(self, batch, loss_sum)
        events = [(each.start_ns(), each.nbytes()) for each in trace.profiler.kineto_results.events() if each.nbytes()]
        figures["tensors_gib"] = (
            sum(each.nbytes for each in held) + max(accumulate(n for _, n in sorted(events)))
        ) / GIB
        return metrics

    mock.patch.object(TrainStep, "__call__", step).start()


def train(recipe: str, flags: list[str], case: Case, device: torch.device, result: Path) -> None:
    """In a process of its own."""
    figures: dict[str, float] = {}
    if device.type == "cuda":
        allowed = (case.device_gib - DRIVER_GIB) * GIB / torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed), device)
    else:
        profile_last_step(figures)
    if case.model != "ocr":
        mock.patch("tunebook.core.tensor_files.TensorFiles.read_flat", draw_when_read(device)).start()
    if status := importlib.import_module(f"tunebook.recipes.{recipe}.__main__").main(flags):
        sys.exit(status)
    if device.type == "cuda":
        figures = {"process_gib": torch.cuda.max_memory_reserved(device) / GIB, "tensors_gib": peak_memory_gib(device)}
    result.write_text(json.dumps(figures))


def measure(name: str, inputs: Path, options: argparse.Namespace) -> dict[str, Any]:
    case, device = CASES[name], resolve_device(options.device)
    recipe = ocr.RECIPE if case.model == "ocr" else glm.RECIPE
    flags = [f"--config={case.preset}", f"--load={inputs / 'model'}", f"--device={device}", *case.flags]
    flags += [f"--data-path={inputs / 'data.jsonl'}", f"--eval-data-path={inputs / 'test.jsonl'}"]
    flags += [f"--train-iters={options.steps}", "--max-new-tokens=16", "--save-mode=sync"]
    flags += ["--allow-overlap", "--cut-long-samples"]  # Only memory and time are measured, of full samples.
    with tempfile.TemporaryDirectory() as place:
        folder, variables = Path(place), environment(Path(place)) | HUGE_PAGES
        gib = psutil.virtual_memory().total / GIB if device.type == "cpu" else case.device_gib
        planning = ["plan", *flags, "--world-size=1", f"--device-memory-gib={gib}", f"--save={folder}"]
        subprocess.run([sys.executable, "-m", "tunebook", recipe, *planning], env=variables, check=True)
        work = json.dumps([recipe, [*flags, "--no-eval-first", f"--save={folder / 'run'}"], name, str(device), place])
        subprocess.run([sys.executable, __file__, "--train", work], env=variables, check=True)
        plan, figures = (json.loads((folder / file).read_text()) for file in ("plan.json", "result.json"))
        lines = [line for line in read_metrics(folder / "run/metrics.jsonl") if "seconds" in line]
    planned, timed = plan["bytes_per_device"]["total"] / GIB, lines[1:-1] or lines[:1]
    figures |= {"planned_gib": planned, "error": planned / figures["tensors_gib"] - 1, "fits": plan["fits"]}
    return figures | {key: statistics.median(line[key] for line in timed) for key in ("seconds", "tokens_per_s")}


def main() -> None:
    if sys.argv[1:2] == ["--train"]:
        recipe, flags, name, device, folder = json.loads(sys.argv[2])
        train(recipe, flags, CASES[name], torch.device(device), Path(folder, "result.json"))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=CASES)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=STEPS, help="the first and the last are not timed")
    parser.add_argument("--inputs", type=Path, help="keep the models and the data here, and use them again")
    parser.add_argument("--shrink", action="store_true", help="small models, to rehearse")
    options, figures = parser.parse_args(), dict[str, Any]()
    for model in dict.fromkeys(CASES[name].model for name in options.names):
        with inputs_folder(options.inputs and options.inputs / model, model) as folder:
            write_inputs(model, folder, options)
            figures |= {name: measure(name, folder, options) for name in options.names if CASES[name].model == model}
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
