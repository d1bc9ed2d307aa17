"""Runs the OCR recipe, and ends it after some decoding steps.

The argument is JSON. A step is recognised by its call of the token embedding, whichever loop makes that call, so the
time from one to the next includes the choice of the token and the loop's own work.
"""

import json
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from tunebook.recipes.deepseek_ocr2.__main__ import main as run_recipe


def main() -> None:
    job = json.loads(sys.argv[1])
    starts: list[float] = []
    tokens: list[list[int]] = []

    def note_step(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if not isinstance(module, nn.Embedding):
            return
        if inputs[0].numel() > job["rows"]:  # a prompt
            starts.clear()
            tokens.clear()
            return
        starts.append(time.perf_counter())
        tokens.append(sorted(inputs[0].flatten().tolist()))
        if len(starts) == job["steps"]:
            Path(job["result"]).write_text(json.dumps({"starts": starts, "tokens": tokens}))
            sys.exit()

    register_module_forward_pre_hook(note_step)
    if status := run_recipe(job["flags"]):
        sys.exit(status)
    if len(starts) < job["steps"]:
        sys.exit(f"the run ended without {job['steps']} decoding steps in a row")


if __name__ == "__main__":
    main()
