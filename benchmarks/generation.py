"""Times each token after the prompt, for 8 receipt lines with a full-size OCR adapter on a CPU, beside the release."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import PreTrainedModel

import ocr
from jobs import environment
from material import inputs_folder, receipt_lines, write_rows
from real_size import PRESET, with_adapters
from tunebook import seeded

LINES = 8
ADAPTER_STD = 0.02
CONTENDERS = ("tunebook", "release")


@dataclass(frozen=True)
class Timing:
    starts: list[float]  # when each decoding step began, in seconds
    tokens: list[list[int]]  # what each of them was given, sorted, since the rows may be in any order

    @property
    def seconds(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.starts)]


def write_adapter(model: PreTrainedModel, base: Path, folder: Path) -> None:
    """The preset's adapter with both factors random, so that the generated tokens depend on it."""
    adapted: Any = with_adapters(model, ocr.RECIPE)
    settings = adapted.peft_config["default"]
    settings.base_model_name_or_path = str(base)
    settings.save_pretrained(folder)
    shapes = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    factors = {name: ADAPTER_STD * torch.randn(factor.shape) for name, factor in shapes.items()}
    save_file(factors, folder / "adapter_model.safetensors")


def time_tokens(name: str, adapter: Path, lines: Path, cache: Path, tokens: int) -> Timing:
    """In the evaluation with which a training run begins."""
    with tempfile.TemporaryDirectory() as temporary:
        output = Path(temporary)
        settings = {
            "load": adapter,
            "data-path": lines,
            "eval-data-path": lines,
            "save": output / "run",
            "device": "cpu",
            "dtype": "fp32",
            "eval-batch-size": LINES,
            "max-new-tokens": tokens + 2,  # The prompt gives one, and the start of a further step ends the last.
        }
        # The tower is not timed, so the contenders may share its cached features.
        flags = ["train", *PRESET, "--eval-first", "--cache-vision", "--allow-overlap"]
        flags += [f"--{name}={value}" for name, value in settings.items()]
        job = {"flags": flags, "steps": tokens + 1, "rows": LINES, "result": str(output / "result.json")}
        command = [sys.executable, str(Path(__file__).parent / "with_generation.py"), json.dumps(job)]
        variables = environment(output, release=name == "release") | {"TUNEBOOK_CACHE": str(cache)}
        done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise SystemExit(f"{done.stdout[-4000:]}\n{name} failed to generate: {done.returncode}")
        return Timing(**json.loads((output / "result.json").read_text()))


def measure(folder: Path, options: argparse.Namespace) -> dict[str, Timing]:
    with tempfile.TemporaryDirectory() as temporary:
        adapter, lines = Path(temporary, "adapter"), Path(temporary, "lines.jsonl")
        with seeded("benchmark"):
            model, processor = ocr.write_model(folder, shrunken=options.shrink)
            write_adapter(model, folder / "model", adapter)
            write_rows(lines, receipt_lines(LINES, Path(temporary)))
        timings = {}
        for name in options.only:
            timings[name] = timing = time_tokens(name, adapter, lines, Path(temporary, "cache"), options.tokens)
            # The release keeps a finished row in its batch, and gives it the end token.
            if any(len(step) != LINES or processor.tokenizer.eos_token_id in step for step in timing.tokens):
                raise SystemExit(f"{name} did not keep {LINES} unfinished rows in one batch: {timing.tokens}")
            each = " ".join(f"{seconds:.3f}" for seconds in timing.seconds)
            print(f"{name:<9} {statistics.median(timing.seconds):.3f} s a token, the median of {each}", flush=True)
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the figures here")
    parser.add_argument("--tokens", type=int, default=5, help="how many to time")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="run only these contenders")
    parser.add_argument("--inputs", type=Path, help="keep the model here, or use that of `run.py ocr-real --inputs`")
    parser.add_argument("--shrink", action="store_true", help="a small model in place of the one of the real size")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    transformers.logging.disable_progress_bar()

    with inputs_folder(options.inputs, "ocr-real") as folder:
        timings = measure(folder, options)
    medians = {name: statistics.median(timing.seconds) for name, timing in timings.items()}
    speedup = medians["release"] / medians["tunebook"] if len(medians) == len(CONTENDERS) else None
    agrees = all(first.tokens == second.tokens for first, second in pairwise(timings.values()))
    if speedup:
        print(f"tunebook: {speedup:.1f}x the speed, with {'the same' if agrees else 'other'} tokens")
    if options.json:
        rows = {
            name: {"token_seconds": medians[name], "seconds": timing.seconds, "tokens": timing.tokens}
            for name, timing in timings.items()
        }
        figures = {"speedup": speedup, "contenders": rows, "agrees": agrees, "shrunken": options.shrink}
        options.json.write_text(json.dumps(figures, indent=2) + "\n")
    if not agrees:
        raise SystemExit("the contenders did not generate the same tokens")


if __name__ == "__main__":
    main()
