"""What `plan` counts, against the real sizes' budgets and against real runs."""

import contextlib
import math
import os
import socket
import struct
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.glm4v_moe.test_scale import write_wider
from tests.helpers import read_json, read_lines, steps, write_lines
from tunebook.hardware import ranks
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.model.parts import PARTS, load_config
from tunebook.sources.models import Source
from tunebook.training.step import TrainStep
from tunebook.vlm.planning import trace
from tunebook.vlm.planning.planner import Devices, Job, Planner, usable_bytes
from tunebook.vlm.planning.workload import NO_DATA, find_workload

GB = 1e9
AS_RELEASED = ["--ep-size", 1, "--frozen-weights", "sharded", "--micro-batch-size", 1]


@pytest.fixture
def plan(glm, tmp_path):
    def plan(*flags):
        glm("plan", "--device-memory-gib", 80, *flags, "--save", tmp_path / "plan")
        return read_json(tmp_path / "plan/plan.json")

    return plan


@pytest.fixture
def real(real_data):
    return ["--load", real_data / "model_meta/GLM-4.5V", "--device", "cuda", "--dtype", "bf16", "--sample-tokens", 400]


@pytest.mark.scale
def test_the_lora_preset_is_planned_in_half_a_minute(plan, real):
    started = time.monotonic()
    plan("--config", "lora", real, "--world-size", 8)
    assert time.monotonic() - started < 30


def test_the_lora_preset_on_one_node_moves_tokens_only(plan, real):
    found = plan("--config", "lora", real, "--world-size", 8)
    assert found["mesh"] == {"shard_size": 8, "ep_size": 8, "cp_size": 1, "frozen_whole": True} and found["fits"]
    assert found["per_step"]["received_bytes"] < 60 * GB and found["per_generated_token"]["received_bytes"] < 0.2 * GB
    # Two passes and a recomputation through 12.7B active weights, of which the head's 0.6B are not recomputed.
    assert found["per_step"]["needed_flops"] == pytest.approx(4 * 12.7e9 * 1600, rel=0.05)
    assert 1.4 < found["per_step"]["flops"] / found["per_step"]["needed_flops"] < 1.5


@pytest.mark.scale
def test_plain_sharding_moves_what_was_counted_on_all_46_layers_of_the_release(plan, real):
    found = plan("--config", "lora", real, "--world-size", 8, AS_RELEASED)
    assert found["per_step"]["received_by_collective"]["all_gather"] == pytest.approx(1505 * GB, rel=0.005)
    assert found["per_generated_token"]["received_bytes"] == pytest.approx(188 * GB, rel=0.005)


@pytest.mark.scale
def test_the_full_preset_on_128_ranks_moves_a_fifth_of_plain_sharding(plan, real):
    chosen, plain = (plan("--config", "full", real, "--world-size", 128, flags) for flags in ([], AS_RELEASED))
    # Two gathers in bf16, and one reduction in fp32.
    assert plain["per_step"]["received_bytes"] == pytest.approx(8 * plain["trainable"] * 127 / 128, rel=0.005)
    assert chosen["per_step"]["received_bytes"] < plain["per_step"]["received_bytes"] / 5


@pytest.fixture(scope="module")
def deep(base, tmp_path_factory):
    """Six like layers, so that the trace skips some; wide enough that gloo's own headers are lost in the data."""
    folder = tmp_path_factory.mktemp("deep")
    write_wider(folder / "base", base, {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 7})
    text = "".join(map(chr, torch.randint(33, 123, (4 * 400,), generator=torch.manual_seed(0)).tolist()))
    rows = [{"query": "?", "response": text[start : start + 400].replace("<", "(")} for start in range(0, 1600, 400)]
    data = write_lines(folder / "rows.jsonl", rows)
    return ["--load", folder / "base", "--data-path", data, "--global-batch-size", 4, "--seq-length", 512]


@pytest.mark.scale
def test_skipping_like_layers_changes_no_count(plan, deep, chats, monkeypatch):
    flags = [*deep, "--data-path", chats, "--world-size", 2, "--recompute", "--no-freeze-projector", "--lora-rank", 2]
    shortened = plan(flags)
    monkeypatch.setattr(trace, "shorten_stacks", lambda _: None)
    whole = plan(flags)
    assert all(whole[key] == shortened[key] for key in ("per_step", "per_generated_token"))
    assert whole["bytes_per_device"] == pytest.approx(shortened["bytes_per_device"], rel=0.01)


def test_flops_are_those_of_a_real_step_and_give_the_mfu(glm, plan, deep, chats, tmp_path, monkeypatch):
    def attention(products, skipped=0):
        """torch leaves out the CPU's. The frozen tower's is not causal, and has as many key heads as query heads."""
        return lambda *shapes, **_: (
            products * math.prod(shapes[skipped]) * shapes[skipped][2] * (2 if shapes[0] == shapes[skipped + 1] else 1)
        )

    aten, flags = torch.ops.aten, [*deep, "--data-path", chats, "--lora-rank", 8, "--no-freeze-projector"]
    formulas = {
        aten._grouped_mm: lambda rows, weights, *_, **__: 2 * math.prod(rows) * weights[-1],
        aten._scaled_dot_product_flash_attention_for_cpu: attention(2),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention(5, skipped=1),
    }
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    accumulate = TrainStep._accumulate

    def counted(*args):
        with counter:
            return accumulate(*args)

    monkeypatch.setattr(TrainStep, "_accumulate", counted)
    glm(flags, "--train-iters", 1, "--peak-tflops", 2, "--save", tmp_path / "run")
    step, (line,) = plan(flags, "--world-size", 1)["per_step"], read_lines(tmp_path / "run/metrics.jsonl")
    assert step["flops"] == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert step["needed_flops"] == pytest.approx(step["flops"], rel=0.02)  # nothing is recomputed
    assert line["mfu"] / 100 * 2e12 * line["seconds"] == pytest.approx(step["needed_flops"])


def bytes_received():
    """By all of this process's TCP sockets, as the kernel counts them."""
    total = 0
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with contextlib.suppress(OSError):
            if str(Path(f"/proc/self/fd/{name}").readlink()).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as each:
                    total += struct.unpack_from("Q", each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256), 128)[0]
    return total


@contextlib.contextmanager
def reporting_bytes():
    """As one more metric of each step, averaged over the ranks."""
    plain = TrainStep.__call__

    def step(self, *args):
        before = bytes_received()
        ranks.barrier()
        metrics = plain(self, *args)
        return metrics | {"received": sum(ranks.gather(bytes_received() - before)) / ranks.world_size()}

    with mock.patch.object(TrainStep, "__call__", step):
        yield


MESHES = {
    "chosen": ["--recompute"],
    "sharded": ["--ep-size", 1, "--dtype", "bf16"],
    "replicated": ["--shard-size", 1],
    "lora with experts": ["--lora-rank", 8, "--ep-size", 2],
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.scale
@pytest.mark.parametrize("count", [2, 4])
def test_the_traffic_is_what_the_sockets_of_a_real_run_receive(glm, plan, deep, tmp_path, count):
    runs = ([deep, flags, "--train-iters", 2, "--save", tmp_path / name] for name, flags in MESHES.items())
    glm.on_ranks(count, *runs, around=reporting_bytes)
    for name, flags in MESHES.items():
        step = plan(deep, flags, "--world-size", count)["per_step"]
        # gloo has no reduce-scatter, and does an all-reduce instead, which moves twice as much.
        expected = step["received_bytes"] + step["received_by_collective"]["reduce_scatter"]
        measured = steps(tmp_path / name, "received")[1]
        print(f"{name} on {count} ranks: {measured / 1e6:.1f} MB, traced {expected / measured - 1:+.2%}")
        assert expected == pytest.approx(measured, rel=0.02), name


@pytest.mark.scale
def test_the_choice_of_a_mesh(real_data):
    config, source = Config(lora_rank=8, recompute=True), Source("real", real_data / "model_meta/GLM-4.5V")
    workload = find_workload(NO_DATA, config, 8, load_config(source), PARTS, training=True)
    planner = Planner(Job(load_config(source), PARTS, source, torch.bfloat16), workload)

    def choice(world, node=8, gib=80, **flags):
        mesh = planner.plan(replace(config, **flags), Devices(world, node, usable_bytes(gib * 2**30))).mesh
        return mesh.shard_size, mesh.ep_size, mesh.frozen_whole, mesh.gather_for_evaluation

    assert choice(16) == (16, 8, True, True)
    assert choice(24) == (8, 8, True, True)  # 128 experts do not divide over 24
    assert choice(16, node=4, gib=141) == (16, 4, True, True)
    assert choice(16, gib=48) == (16, 8, False, False)
    assert choice(8, gib=288) == (8, 1, True, True)
    assert choice(7) == (7, 1, False, False)
    assert choice(16, shard_size=8) == (8, 8, False, True)
    assert choice(16, ep_size=2) == (16, 2, False, False)
    assert choice(8, frozen_weights="sharded") == (8, 8, False, True)


def test_lengths_come_from_one_source_and_fit(glm, job):
    plan = ["plan", "--world-size", 1, "--device-memory-gib", 1, "--sample-tokens", 5000]
    assert "not both" in glm.refuses(plan, job)
    assert "more than --seq-length" in glm.refuses(plan, job[:2])


def test_the_hours_follow_from_the_work_and_the_stated_speeds(plan, job, chats):
    flags = [*job[:2], "--data-path", chats, "--global-batch-size", 11, "--world-size", 1, "--epochs", 100]
    flags += ["--device", "cuda"]
    uncached = plan(flags, "--peak-tflops", 1e-3, "--no-cache-vision")
    at_peak = 100 * uncached["per_step"]["flops"] / 1e9 / 3600
    assert [uncached["hours"][end] for end in ("least", "most")] == pytest.approx([at_peak / 0.4, at_peak / 0.05])
    assert uncached["hours"]["assumed"][:2] == [
        "100 steps like the first",
        "5% to 40% of 0.001 TFLOP/s a device, as --peak-tflops says",
    ]
    cached = plan(flags, "--peak-tflops", 1e-3)["hours"]
    assert cached["most"] < uncached["hours"]["most"] and "first epoch only" in cached["assumed"][2]
    evaluated = plan(flags, "--peak-tflops", 1e-3, "--eval-data-path", chats, "--eval-interval", 10)["hours"]
    assert evaluated["least"] > cached["least"] and "11 evaluation(s) of 11 samples" in evaluated["assumed"][3]
