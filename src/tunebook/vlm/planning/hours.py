"""The hours that a job will take: what the trace counts, at the speeds that such hardware usually reaches.

Each range is an array of the best case and the worst.
"""

import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tunebook.hardware.peak import peak_tflops
from tunebook.hardware.products import product
from tunebook.settings.language import LanguageConfig
from tunebook.settings.rewards import draws_in_training
from tunebook.training.run import interval_for_choice
from tunebook.vlm.planning.planner import Devices

A100_TFLOPS = {2: 312.0, 4: 19.5}  # by the bytes of a value
SHARES_OF_PEAK, SHARES_OF_PEAK_ON_CPU = np.array([0.4, 0.05]), np.array([0.9, 0.45])
GB_PER_S_IN_NODE, GB_PER_S_BETWEEN_NODES, GB_PER_S_OF_HOST_MEMORY = np.array([[200, 20], [25, 5], [40, 15]])
MS_PER_LAYER = np.array([0.5, 3])  # for a generated token, which waits for the host's launches
ANSWER_LENGTHS = np.array([1, 3])  # over the references' mean. A batch lasts as long as its longest answer.


@dataclass(frozen=True)
class Work:
    step: Counter[str]  # one rank's `flops`, `received` bytes, and the `frozen_vision_flops` among the former
    token: Counter[str]  # the same for a generated token
    steps: int
    steps_per_epoch: int
    held_out: int
    answer_tokens: float
    layers: int


def estimate_hours(work: Work, config: LanguageConfig, devices: Devices, dtype: torch.dtype) -> dict[str, Any]:
    """`least`, `most`, and what was `assumed`."""
    on_cpu, (peak, origin) = devices.kind == "cpu", _peak_tflops(config, devices, dtype)
    shares = SHARES_OF_PEAK_ON_CPU if on_cpu else SHARES_OF_PEAK
    links = GB_PER_S_IN_NODE if devices.count <= devices.per_node and not on_cpu else GB_PER_S_BETWEEN_NODES
    assumed = [
        f"{work.steps:,} steps like the first",
        f"{shares[1]:.0%} to {shares[0]:.0%} of {peak:.3g} TFLOP/s a device, {origin}",
        *[f"{links[1]} to {links[0]} GB/s between devices, hidden behind the computing only at best"]
        * (devices.count > 1),
    ]

    def step_seconds(flops: float) -> np.ndarray:
        computing, waiting = flops / (shares * peak * 1e12), work.step["received"] / (links * 1e9)
        return np.array([max(computing[0], waiting[0]), computing[1] + waiting[1]])

    is_cached = config.cache_vision is not False and config.cache_gib > 0
    spared = work.step["frozen_vision_flops"] * is_cached
    first, later = step_seconds(work.step["flops"]), step_seconds(work.step["flops"] - spared)
    seconds = work.steps * later + min(work.steps, work.steps_per_epoch) * (first - later)
    if spared and work.steps > work.steps_per_epoch:
        assumed.append("the vision encoder's features fit in the cache, so it runs in the first epoch only")
    token = _token_seconds(work, config, dtype, on_cpu) + work.token["received"] / (links * 1e9)
    if draws := draws_in_training(config):
        turns = math.ceil(draws * config.global_batch_size / (config.planned_rows * config.data_ranks(devices.count)))
        seconds += work.steps * config.max_new_tokens * token * [turns if on_cpu else 1, turns]
        assumed.append(f"{draws} outputs for each row, which all reach --max-new-tokens and are all trained on")
        assumed += ["no time for scoring them" + ", or for the reference's passes" * bool(getattr(config, "beta", 0))]
    if work.held_out:
        interval = interval_for_choice(config, work.steps) or config.eval_interval or work.steps
        earlier = config.eval_first + (work.steps - 1) // interval
        # A sample runs forward once, which is about half of training on it, besides a frozen vision encoder.
        seconds += (first + (earlier - 1) * later / 2) * work.held_out / config.global_batch_size
        answers = work.held_out + earlier * len(range(work.held_out)[: config.eval_generate])
        lengths = np.minimum(ANSWER_LENGTHS * work.answer_tokens, config.max_new_tokens)
        batches = answers / (config.planned_rows * config.data_ranks(devices.count))
        seconds += batches * lengths * token
        assumed.append(
            f"{earlier + 1} evaluation(s) of {work.held_out:,} samples, with answers of {lengths[0]:.0f} to "
            f"{lengths[1]:.0f} tokens at {1000 * token[0]:.0f} to {1000 * token[1]:.0f} ms each"
        )
    assumed.append(
        "no time for loading, saving, or waiting for data" + " or for --cpu-offload's copies" * config.cpu_offload
    )
    return {"least": seconds[0] / 3600, "most": seconds[1] / 3600, "assumed": assumed}


def _token_seconds(work: Work, config: LanguageConfig, dtype: torch.dtype, on_cpu: bool) -> np.ndarray:
    if not on_cpu:
        return work.layers * MS_PER_LAYER / 1000
    # It waits for its weights, which the rows share at best.
    read = work.token["flops"] / 2 * dtype.itemsize / np.array([config.planned_rows, 1])
    return read / (GB_PER_S_OF_HOST_MEMORY * 1e9)


def _peak_tflops(config: LanguageConfig, devices: Devices, dtype: torch.dtype) -> tuple[float, str]:
    if config.peak_tflops:
        return config.peak_tflops, "as --peak-tflops says"
    if devices.kind == "cpu":
        return _measured_tflops(dtype) / min(devices.count, devices.per_node), "as measured on this CPU"
    if devices.kind != "npu" and torch.cuda.is_available() and (known := peak_tflops(torch.device("cuda", 0), dtype)):
        return known, "the peak of this host's GPU"
    return A100_TFLOPS[dtype.itemsize], "the peak of an A100. Give your own with --peak-tflops"


def _measured_tflops(dtype: torch.dtype) -> float:
    rows, weight = torch.ones(1024, 768, dtype=dtype), torch.ones(768, 768, dtype=dtype)
    times: list[float] = []
    while len(times) < 20 and sum(times) < 1:
        start = time.perf_counter()
        product(rows, weight)
        times.append(time.perf_counter() - start)
    return 2 * len(rows) * weight.numel() / min(times) / 1e12
