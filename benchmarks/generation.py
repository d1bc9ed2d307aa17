"""Times each token after the prompt, for 8 receipt lines with a full-size OCR adapter on a CPU."""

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


def time_tokens(adapter: Path, lines: Path, tokens: int) -> Timing:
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
        flags = ["train", *PRESET, "--eval-first", "--allow-overlap"]
        flags += [f"--{name}={value}" for name, value in settings.items()]
        job = {"flags": flags, "steps": tokens + 1, "rows": LINES, "result": str(output / "result.json")}
        command = [sys.executable, str(Path(__file__).parent / "with_generation.py"), json.dumps(job)]
        variables = environment(output)
        done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise SystemExit(f"{done.stdout[-4000:]}\nthe recipe failed to generate: {done.returncode}")
        return Timing(**json.loads((output / "result.json").read_text()))


def measure(folder: Path, options: argparse.Namespace) -> Timing:
    with tempfile.TemporaryDirectory() as temporary:
        adapter, lines = Path(temporary, "adapter"), Path(temporary, "lines.jsonl")
        with seeded("benchmark"):
            model, _ = ocr.write_model(folder, shrunken=options.shrink)
            write_adapter(model, folder / "model", adapter)
            write_rows(lines, receipt_lines(LINES, Path(temporary)))
        timing = time_tokens(adapter, lines, options.tokens)
    if any(len(step) != LINES for step in timing.tokens):
        raise SystemExit(f"the batch did not keep {LINES} unfinished rows: {timing.tokens}")
    return timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the figures here")
    parser.add_argument("--tokens", type=int, default=5, help="how many to time")
    parser.add_argument("--inputs", type=Path, help="keep the model here, or use that of `run.py ocr-real --inputs`")
    parser.add_argument("--shrink", action="store_true", help="a small model in place of the one of the real size")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    transformers.logging.disable_progress_bar()

    with inputs_folder(options.inputs, "ocr-real") as folder:
        timing = measure(folder, options)
    median, each = statistics.median(timing.seconds), " ".join(f"{seconds:.3f}" for seconds in timing.seconds)
    print(f"{median:.3f} s a token, the median of {each}")
    if options.json:
        figures = {
            "token_seconds": median,
            "seconds": timing.seconds,
            "tokens": timing.tokens,
            "shrunken": options.shrink,
        }
        options.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
