"""GRPO with granite-docling: `speed` times a step against TRL's, and `gain` compares it with more supervised tuning."""

import argparse
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
from peft import LoraConfig
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import tunebook
from material import required_data, write_rows
from reading import MODEL
from tunebook.cli.parse import as_flags
from tunebook.recipes.any_vlm.__main__ import main as run_recipe
from tunebook.recipes.any_vlm.config import Config
from tunebook.training import TrainStep, read_metrics
from tunebook.vlm import Policy

T = TypeVar("T")
DRAWS, TOKENS, RANK, PAGE_SIZE = 8, 100, 16, (1200, 1200)  # A square page has 17 tiles, and 1,142 tokens in its prompt.
LUCK = "import random\n\ndef luck(output, row):\n    return random.random()\n"


def with_tunebook(folder: Path, dtype: str, *, shared: bool) -> tuple[float, float]:
    """The seconds of the second step, and of its update alone. No output stops, and no features are cached."""
    updates, update, draw = [], TrainStep.__call__, Policy.draw

    def timed_update(*arguments: Any) -> Any:
        start, metrics = time.perf_counter(), update(*arguments)
        updates.append(time.perf_counter() - start)
        return metrics

    def draw_to_the_cap(policy: Any, batch: Any) -> Any:
        policy._dataset.stop_tokens = [-1]
        return draw(policy, batch)

    settings: dict[str, Any] = {"objective": "grpo", "reward": f"{folder / 'luck.py'}:luck", "draws": DRAWS}
    settings |= {"load": MODEL, "lora_rank": RANK, "max_new_tokens": TOKENS, "dtype": dtype, "device": "cpu"}
    settings |= {"data_path": folder / "page.jsonl", "global_batch_size": 1, "train_iters": 2, "cache_vision": False}
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(TrainStep, "__call__", timed_update))
        patches.enter_context(mock.patch.object(Policy, "draw", draw_to_the_cap))
        for module in () if shared else ("forward", "reinforcement.policy"):
            patches.enter_context(mock.patch(f"tunebook.vlm.{module}.shares_prompts", lambda _: False))
        settings |= {"save": (run := folder / f"run-{shared}"), "num_workers": 0, "save_interval": 0}
        if status := run_recipe(as_flags(Config, settings, "the benchmark")):  # in this process, for the patches
            raise SystemExit(status)
    return read_metrics(run / "metrics.jsonl")[-1]["seconds"], updates[-1]


def with_trl(folder: Path, dtype: str) -> float:
    import datasets
    import trl

    question = [{"role": "user", "content": "Convert this page to docling."}]
    settings: dict[str, Any] = {"num_generations": DRAWS, "max_steps": 1}
    # All are drawn in one batch. The update takes one at a time, which needs the least memory.
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": DRAWS}
    settings |= {"max_completion_length": TOKENS, "generation_kwargs": {"min_new_tokens": TOKENS, "use_cache": True}}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    trainer = trl.GRPOTrainer(
        AutoModelForImageTextToText.from_pretrained(
            MODEL, dtype={"bf16": torch.bfloat16, "fp32": torch.float32}[dtype]
        ),
        reward_funcs=lambda completions, **_: torch.rand(len(completions)).tolist(),
        args=trl.GRPOConfig(str(folder / "trl"), report_to="none", **settings),
        train_dataset=datasets.Dataset.from_list([{"prompt": question, "image": Image.open(folder / "page.png")}]),
        processing_class=AutoProcessor.from_pretrained(MODEL),
        peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=r"model\.text_model\.layers\..*_proj"),
    )
    return float(trainer.train().metrics["train_runtime"])


def in_new_process(work: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """One process would not have the memory for all."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments, **options).result()


def speed(data: Path, folder: Path, dtype: str) -> None:
    receipt = min((data / "ocr/sroie").rglob("*.jpg"))
    Image.open(receipt).convert("RGB").resize(PAGE_SIZE).save(folder / "page.png")
    write_rows(folder / "page.jsonl", [{"image": "page.png"}])
    (folder / "luck.py").write_text(LUCK)
    step, update = in_new_process(with_tunebook, folder, dtype, shared=True)
    _, separate = in_new_process(with_tunebook, folder, dtype, shared=False)
    print(f"the update: {update:.1f} s, and {separate:.1f} s with separate copies: {separate / update:.2f}x")
    print(f"a whole step: {step:.1f} s", flush=True)
    theirs = in_new_process(with_trl, folder, dtype)
    print(f"TRL's step: {theirs:.1f} s: {theirs / step:.2f}x")


def gain(data: Path, folder: Path, dtype: str, start: Path, steps: int) -> None:
    """On one thread each. Both read the features that `start` has cached, so the time is the decoder's."""
    lines = data / "ocr/manuscripts"

    def train(name: str, *flags: object) -> float:
        common = ["--load", start, "--data-path", lines / "train.jsonl", "--global-batch-size", 2, "--cache-vision"]
        common += ["--dtype", dtype, "--save", folder / name]
        command = [sys.executable, "-m", "tunebook", "any_vlm", *common, *flags]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([*map(str, command)], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])

    def step_seconds(name: str) -> float:
        return sum(line.get("seconds", 0) for line in read_metrics(folder / name / "metrics.jsonl"))

    grpo = ["--objective", "grpo", "--reward", "edit", "--train-iters", steps]
    seconds = {"grpo": train("grpo", *grpo)}
    train("trial", "--train-iters", 5)
    supervised = ["--train-iters", math.ceil(5 * step_seconds("grpo") / step_seconds("trial"))]
    seconds["sft"] = train("sft", *supervised)
    for name, flags in {"grpo": grpo, "sft": supervised}.items():  # The finished runs only evaluate.
        train(name, *flags, "--eval-data-path", lines / "test.jsonl")
    print(f"CPU seconds: {seconds}; supervised steps: {supervised[1]}", flush=True)
    for first, second in [(start, folder / "grpo"), (start, folder / "sft"), (folder / "sft", folder / "grpo")]:
        scores = tunebook.diff(first, second, save=folder / "diff")["scores"]
        print(f"{first.name} to {second.name}:", {name: scores[name] for name in ("cer", "median_cer", "loop_rate")})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["speed", "gain"])
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--start", type=Path, help="for `gain`: a run of the `lora` preset on the manuscript lines")
    parser.add_argument("--steps", type=int, default=30, help="of GRPO, for `gain`")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    options = parser.parse_args()
    data = required_data()
    if options.task == "gain" and not options.start:
        parser.error("gain needs --start")
    with tempfile.TemporaryDirectory() as temporary:
        if options.keep:
            options.keep.mkdir(parents=True)
        folder = options.keep or Path(temporary)
        if options.task == "speed":
            speed(data, folder, options.dtype)
        else:
            gain(data, folder, options.dtype, options.start, options.steps)


if __name__ == "__main__":
    main()
