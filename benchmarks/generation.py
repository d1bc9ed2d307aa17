"""Times the decoding steps of the full-size DeepSeek-OCR-2 on a CPU, against what its memory can deliver."""

import argparse
import gc
import json
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from peft import get_peft_model_state_dict
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel

import ocr
from material import inputs_folder
from real_size import with_adapters
from tunebook import SamplingSettings, seeded
from tunebook.hardware.products import product
from tunebook.model.experts import find_experts
from tunebook.recipes.deepseek_ocr2.config import Config
from tunebook.recipes.deepseek_ocr2.model.parts import load_model
from tunebook.recipes.deepseek_ocr2.model.source import load_processor
from tunebook.sources import find_source
from tunebook.training import evaluating
from tunebook.vlm import Loaded, TextSample, generate
from tunebook.vlm.planning.workload import text_sample

ADAPTER_STD = 0.02
PAGE_TOKENS, LINE_TOKENS, STEPS, DRAWN_TOKENS = 1100, 64, 12, 50
EARLIER_STEPS = 80  # The timed ones are from the middle of an answer.
SAMPLING = SamplingSettings(temperature=1)


def write_adapter(model: PreTrainedModel, base: Path, folder: Path) -> None:
    """The preset's adapter with both factors random."""
    adapted: Any = with_adapters(model, ocr.RECIPE)
    settings = adapted.peft_config["default"]
    settings.base_model_name_or_path = str(base)
    settings.save_pretrained(folder)
    shapes = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    factors = {name: ADAPTER_STD * torch.randn(factor.shape) for name, factor in shapes.items()}
    save_file(factors, folder / "adapter_model.safetensors")


def load(folder: Path, dtype: Any) -> Loaded:
    config, source = Config(device="cpu", dtype=dtype), find_source(str(folder))
    return load_model(config, source, load_processor(config, source), training=False)


def prompt(index: int, tokens: int) -> TextSample:
    """After the vision encoder, a page costs what so much text does."""
    ids = torch.randint(4, ocr.LEARNED_TOKENS, (tokens,), generator=torch.Generator().manual_seed(index))
    return replace(text_sample(tokens), index=index, input_ids=ids, prompt_length=tokens)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def write(loaded: Loaded, samples: list[TextSample], tokens: int, **options: Any) -> None:
    """No row stops, and none is drafted, since random weights would repeat themselves."""
    with evaluating(loaded.model, loaded.dtype):
        generate(loaded.model, samples, loaded.dtype, stop_tokens=[-1], max_new_tokens=tokens, drafts=False, **options)


class Cost(NamedTuple):
    seconds: float
    bytes: float  # of weights and cache that must be read


def weight_bytes(modules: Iterable[nn.Module]) -> int:
    return sum(weight.nbytes for module in modules for weight in module.parameters())


def step(loaded: Loaded, samples: list[TextSample], **options: Any) -> dict[str, Cost]:
    """From one token to the next, as a median: the whole `step`, and its largest parts."""
    decoder, head = loaded.model.model.language_model, loaded.model.lm_head
    routed, attention = [each.module for each in find_experts(decoder)], [layer.self_attn for layer in decoder.layers]
    parts = {"routed experts": routed, "attention": attention, "head": [head]}
    starts, chosen, spent = list[float](), [], defaultdict[str, Counter[int]](Counter)

    def clock(name: str, sign: int, *_: object) -> None:
        spent[name][len(starts)] += sign * time.perf_counter_ns()

    with ExitStack() as hooks:
        hooks.enter_context(decoder.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter())))
        for module in routed:
            hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1])))
        for name, modules in parts.items():
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(partial(clock, name, -1)))
                hooks.enter_context(module.register_forward_hook(partial(clock, name, 1)))
        write(loaded, samples, EARLIER_STEPS + STEPS, **options)

    busy = sum(len(each.unique()) for each in chosen[-STEPS * len(routed) :]) / STEPS
    cached = 2 * sum(each.k_proj.out_features for each in attention) * loaded.dtype.itemsize
    sizes = {name: float(weight_bytes(modules)) for name, modules in parts.items()}
    others = weight_bytes([decoder.layers, head]) - sum(sizes.values())
    sizes["routed experts"] *= busy / (len(routed) * routed[0].num_experts)
    sizes["attention"] += cached * sum(each.tokens for each in samples)
    whole = statistics.median(end - start for start, end in pairwise(starts[-STEPS - 1 :]))
    costs = {name: Cost(statistics.median([*spent[name].values()][-STEPS:]) / 1e9, sizes[name]) for name in parts}
    rest = Cost(whole - sum(each.seconds for each in costs.values()), others)
    return {"step": Cost(whole, others + sum(sizes.values())), **costs, "the rest": rest}


def bytes_per_second(weight: torch.Tensor) -> float:
    """The fastest of several ways to read a weight that is far larger than the processor's caches."""
    row = weight[:1].clone()
    ways: list[Callable[[], object]] = [weight.sum, lambda: torch.mv(weight, row[0]), lambda: product(row, weight)]
    return weight.nbytes / min(seconds(way) for way in ways for _ in range(5))


def measure_base(loaded: Loaded) -> dict[str, float]:
    page, lines = prompt(0, PAGE_TOKENS), [prompt(index, LINE_TOKENS) for index in range(32)]
    bandwidth = bytes_per_second(loaded.model.lm_head.weight.detach())
    # Each draw has a cache of its own, so a step costs what it would with 8 pages.
    costs = step(loaded, [page] * 8, sampling=SAMPLING)
    for name, cost in costs.items():
        share = cost.bytes / bandwidth / cost.seconds
        print(f"{name}: {cost.seconds:.3f} s for {cost.bytes / 1e9:.2f} GB, {share:.0%} of the limit", flush=True)
    alone = seconds(lambda: write(loaded, [page], DRAWN_TOKENS, sampling=SAMPLING))
    together = seconds(lambda: write(loaded, [page] * 8, DRAWN_TOKENS, sampling=SAMPLING))
    greedy, sampled = step(loaded, lines)["step"], step(loaded, lines, sampling=SAMPLING)["step"]
    return {
        "gb_per_second": bandwidth / 1e9,
        "step_seconds": costs["step"].seconds,
        "share_of_limit": costs["step"].bytes / bandwidth / costs["step"].seconds,
        "sampled_against_greedy": greedy.seconds / sampled.seconds,
        "draws_against_runs": 8 * alone / together,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the figures here")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32", help="bf16 is faster where the CPU has it")
    parser.add_argument("--inputs", type=Path, help="keep the model here, or use that of `run.py ocr-real --inputs`")
    parser.add_argument("--shrink", action="store_true", help="a small model in place of the one of the real size")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()

    with inputs_folder(options.inputs, "ocr-real") as folder, tempfile.TemporaryDirectory() as adapter:
        with seeded("benchmark"):
            write_adapter(ocr.write_model(folder, shrunken=options.shrink)[0], folder / "model", Path(adapter))
        figures = measure_base(load(folder / "model", options.dtype))
        gc.collect()  # Two models would not fit.
        adapted = step(load(Path(adapter), options.dtype), [prompt(0, PAGE_TOKENS)] * 8, sampling=SAMPLING)
    figures["adapter_against_none"] = figures["step_seconds"] / adapted["step"].seconds
    for name, value in figures.items():
        print(f"{name}: {value:.3f}")
    if options.json:
        options.json.write_text(json.dumps(figures | {"shrunken": options.shrink}, indent=2) + "\n")


if __name__ == "__main__":
    main()
