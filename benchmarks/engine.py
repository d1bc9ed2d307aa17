"""Times the two forms of the loss at the real models' head sizes, and the self-check on their real configs."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from tunebook.recipes.deepseek_ocr2.model import parts as ocr
from tunebook.recipes.glm4v_moe.model import parts as glm
from tunebook.sources import find_source
from tunebook.vlm.building.self_check import choose_fast_paths
from tunebook.vlm.loading import patch_model
from tunebook.vlm.objectives.loss import chunked_cross_entropy, chunked_log_probabilities

ROUNDS, TOKENS = 5, 512


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_losses(vocabulary: int, width: int, *, head_trains: bool) -> str:
    hidden = torch.randn(TOKENS, width, requires_grad=True)
    head = (0.02 * torch.randn(vocabulary, width)).requires_grad_(head_trains)
    targets, inputs = torch.randint(vocabulary, (TOKENS,)), [hidden, head][: 1 + head_trains]
    forms = {
        "cross-entropy": lambda: torch.autograd.grad(
            chunked_cross_entropy(hidden, head, targets, torch.ones(TOKENS)), inputs
        ),
        "per token": lambda: torch.autograd.grad(-chunked_log_probabilities(hidden, head, targets).sum(), inputs),
    }
    rounds = [{name: seconds(form) for name, form in forms.items()} for _ in range(ROUNDS)]
    return ", ".join(f"{name} {statistics.median(each[name] for each in rounds):.1f} s" for name in forms)


def main() -> None:
    folder = Path(os.environ["TUNEBOOK_TEST_DATA"]) / "model_meta"
    models = {
        "GLM-4.5V": (glm.load_config(find_source(str(folder / "GLM-4.5V"))), glm.PARTS),
        "DeepSeek-OCR-2": (ocr.load_config(folder / "DeepSeek-OCR-2"), ocr.PARTS),
    }
    for name, (config, parts) in models.items():
        check = partial(choose_fast_paths, config, parts, "sdpa", partial(patch_model, parts))
        print(f"{name}, the self-check: {seconds(check):.1f} s")
    for name, (config, _) in models.items():
        for head_trains in (True, False):
            times = time_losses(config.text_config.vocab_size, config.text_config.hidden_size, head_trains=head_trains)
            print(f"{name}, the head {'trains' if head_trains else 'is frozen'}: {times}", flush=True)


if __name__ == "__main__":
    main()
