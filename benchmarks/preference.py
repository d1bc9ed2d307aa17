"""Compares `pairs` and DPO with the model that they start from, and with as much compute of supervised tuning."""

import argparse
import json
import math
import os
import random
import resource
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from transformers import AutoProcessor

from material import inputs_folder, read_rows, real_data, write_rows
from tunebook import format_table
from tunebook.training.metrics import read_metrics

SIDE, CELL = 256, 64  # the tiny OCR model's view, and what one of its patches covers
ROOT = Path(__file__).resolve().parent.parent
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@dataclass(frozen=True)
class Task:
    """Flags, as they would be typed."""

    shared: str  # by all runs
    start: str
    pairs: str
    dpo: str
    more: str  # supervised tuning, for which the number of steps is found
    scoring: str
    scores: tuple[str, ...]


TASKS = {
    "ocr": Task(
        shared="--freeze-part query_1024 --global-batch-size 8 --warmup-ratio 0.05",
        start="--load tiny --train-iters 800 --lr 7e-4",
        pairs="--max-samples 1000 --draws 2 --max-new-tokens 160 --eval-batch-size 100",
        dpo="--lr 1e-4",
        more="--lr 7e-4",
        scoring="--max-new-tokens 160 --eval-batch-size 100 --no-retry-loops",
        scores=("cer", "loop_rate", "exact_match", "loss"),
    ),
    "smolvlm": Task(
        shared="--cache-vision --micro-batch-size 8 --lr 3e-4",
        start=f"--load {SMOLVLM} --processor-path without-tiles --lora-rank 8",
        pairs="--cache-vision --draws 2 --max-new-tokens 32 --eval-batch-size 30",
        dpo="",
        more="",
        scoring="--max-new-tokens 32",
        scores=("exact_match", "cap_rate", "loss"),
    ),
}


def write_leaders(folder: Path) -> None:
    """Lines of a table of contents, such as `7.........42`. A dot in the picture stands for three in the text.

    The picture shows no more than eight, so the length of a longer leader cannot be read. That is where a model loops.
    """
    generator, font = random.Random(0), ImageFont.load_default(56)
    texts: dict[str, str] = {}
    while len(texts) < 4000:
        before, after = (str(generator.randrange(10 ** generator.randint(1, 3))) for _ in range(2))
        dots = min(1 + int(generator.expovariate(1 / 5.5)), 45)
        texts.setdefault(before + "." * min(dots, 8) + after, before + "..." * dots + after)
    rows = [{"image": f"{number}.png", "text": text} for number, text in enumerate(texts.values())]
    for row, drawn in zip(rows, texts, strict=True):
        image = Image.new("L", (SIDE, SIDE), "gray")
        for position, character in enumerate(drawn):
            line, column = divmod(position, SIDE // CELL)
            centre = (column + 0.5) * CELL, (line + 0.5) * CELL
            ImageDraw.Draw(image).text(centre, character, fill="black", font=font, anchor="mm", stroke_width=1)
        image.save(folder / row["image"], compress_level=1)
    generator.shuffle(rows)
    for name, part in {"train": rows[:3000], "validation": rows[3000:3500], "test": rows[3500:]}.items():
        write_rows(folder / f"{name}.jsonl", part)


def write_inputs(name: str, folder: Path) -> Path:
    """Returns the recipe's script."""
    if name == "ocr":
        if not (folder / "test.jsonl").exists():
            write_leaders(folder)
        return ROOT / "recipes/deepseek_ocr2/run.sh"
    if not (data := real_data()):
        raise SystemExit("$TUNEBOOK_TEST_DATA must have chat/vqa_rad")
    if not (folder / "without-tiles").exists():  # With its 17 tiles an image, this would take a day.
        AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False).save_pretrained(folder / "without-tiles")
        for path in (data / "chat/vqa_rad").iterdir():
            (folder / path.name).symlink_to(path)
    return ROOT / "recipes/any_vlm/run.sh"


def compare(task: Task, script: Path, folder: Path, seed: int, held_out: str) -> dict[str, dict[str, float]]:
    def run(name: str, flags: str) -> float:
        """The CPU seconds, on one thread, which other work on the host changes little."""
        command = ["bash", str(script), *flags.split(), "--seed", str(seed), "--save", f"{seed}/{name}"]
        variables = os.environ | {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([*command, "--device", "cpu", "--num-workers", "0"], cwd=folder, env=variables, check=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])

    def train(name: str, flags: str) -> dict[str, float]:
        seconds = run(name, f"{task.shared} {flags}")
        run(name, f"{task.shared} {flags} {task.scoring} --eval-data-path {held_out}.jsonl --no-eval-first")
        scores = json.loads((folder / f"{seed}/{name}/eval.json").read_text(encoding="utf-8"))
        steps = read_metrics(folder / f"{seed}/{name}/metrics.jsonl")[-1]["step"]
        return {score: scores[score] for score in task.scores} | {"steps": steps, "seconds": seconds}

    data, start = "--data-path train.jsonl", f"--load {seed}/start"
    run("warm-up", f"{task.shared} {task.start} {data} --train-iters 1")  # fills the caches
    overhead = run("one-step", f"{task.shared} {task.start} {data} --train-iters 1")
    found = {"start": train("start", f"{task.start} {data}")}
    mining = run("pairs", f"pairs {task.pairs} {start} {data}")
    found["dpo"] = train("dpo", f"--objective dpo {task.dpo} {start} --data-path {seed}/pairs/pairs.jsonl")
    found["dpo"] |= {"seconds": found["dpo"]["seconds"] + mining}
    per_step = (found["start"]["seconds"] - overhead) / (found["start"]["steps"] - 1)
    steps = math.ceil((found["dpo"]["seconds"] - overhead) / per_step)
    found["more sft"] = train("sft", f"{task.more} {start} {data} --train-iters {steps}")
    print(f"seed {seed}: {len(read_rows(folder / f'{seed}/pairs/pairs.jsonl'))} pairs, {found}", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--held-out", choices=["test", "validation"], default="test", help="validation: only for ocr")
    parser.add_argument("--keep", type=Path, help="a folder for the data and the runs; a seed can run in it once")
    options = parser.parse_args()
    with inputs_folder(options.keep, f"preference-{options.task}") as folder:
        if taken := [seed for seed in options.seeds if (folder / str(seed)).exists()]:
            raise SystemExit(f"{folder} has runs of seed {taken[0]}, which would resume and so seem to take no time")
        script = write_inputs(options.task, folder)
        results = [compare(TASKS[options.task], script, folder, seed, options.held_out) for seed in options.seeds]

    def cell(arm: str, name: str) -> str:
        values = [result[arm][name] for result in results]
        return f"{statistics.mean(values):.4g} ({', '.join(f'{value:.4g}' for value in values)})"

    names = [*results[0]["start"]]
    print(format_table(["", *names], [[arm, *(cell(arm, name) for name in names)] for arm in results[0]]))


if __name__ == "__main__":
    main()
