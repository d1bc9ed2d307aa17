"""The memory that `plan` expects, against real runs; and its advice."""

import contextlib
import shutil
import sys
from functools import cache
from unittest import mock

import pytest
import torch

from tests.glm4v_moe.test_scale import write_wider
from tests.helpers import noise, read_json, write_lines
from tests.planned_memory import assert_planned, measuring_steps, peak_bytes
from tunebook.recipes.glm4v_moe import trainer
from tunebook.recipes.glm4v_moe.data import Conversations
from tunebook.vlm.planning import trace

TOWER_TRAINS = ["--no-freeze-vision-encoder", "--no-freeze-projector"]
SETTINGS = {
    "decoder": [],
    "one micro-batch": ["--global-batch-size", 1],
    "recomputed": ["--recompute"],
    "with the tower": TOWER_TRAINS,
    "with the tower, recomputed": [*TOWER_TRAINS, "--recompute"],
    "lora": ["--lora-rank", 8],
    "qlora, recomputed": ["--lora-rank", 8, "--quantize", "nf4", "--recompute", "--lora-dropout", 0.1],
    "bf16": ["--dtype", "bf16", "--recompute"],
}
MESHES = {
    "sharded": ["--ep-size", 1],
    "experts": ["--ep-size", 2, "--lora-rank", 8],
    "context": ["--cp-size", 2, "--ep-size", 1, "--lora-rank", 8, "--recompute", "--frozen-weights", "sharded"],
}


@pytest.fixture(scope="module")
def wide(base, tmp_path_factory):
    """GLM-4.5V's proportions, on samples with two pictures."""
    folder = tmp_path_factory.mktemp("wide")
    text = {"hidden_size": 256, "intermediate_size": 680, "num_hidden_layers": 8, "num_attention_heads": 24}
    text |= {"moe_intermediate_size": 88, "n_routed_experts": 32, "num_experts_per_tok": 8, "vocab_size": 9472}
    write_wider(folder / "base", base, text, {"depth": 6, "hidden_size": 96, "intermediate_size": 680})
    letters = "".join(map(chr, torch.randint(65, 91, (600,), generator=torch.manual_seed(0)).tolist()))
    row = {"query": "<image><image>?", "response": letters, "images": [noise(folder / "a.png", 392, 392).name] * 2}
    data = ["--load", folder / "base", "--data-path", write_lines(folder / "rows.jsonl", [row] * 8)]
    return [*data, "--seq-length", 1024, "--max-pixels", 392 * 392, "--global-batch-size", 2, "--train-iters", 2]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.scale] * (name != "qlora, recomputed")) for name in SETTINGS]
)
def test_the_plan_is_within_a_tenth_of_a_real_step(glm, wide, tmp_path, name):
    with measuring_steps():
        glm(wide, SETTINGS[name], "--save", tmp_path)
    assert_planned(glm, [*wide, *SETTINGS[name]], tmp_path, f"GLM, {name}")


@pytest.mark.scale
@pytest.mark.parametrize("name", MESHES)
def test_the_plan_is_within_a_tenth_of_a_real_step_on_two_ranks(glm, wide, tmp_path, name):
    glm.on_ranks(2, [wide, MESHES[name], "--save", tmp_path], around=measuring_steps)
    assert_planned(glm, [*wide, *MESHES[name]], tmp_path, f"GLM on two ranks, {name}", world_size=2)


@pytest.fixture
def plan(glm, tmp_path):
    def plan(*flags):
        printed = glm("plan", *flags, "--save", tmp_path / "plan")
        return read_json(tmp_path / "plan/plan.json") | {"printed": printed}

    return plan


@pytest.mark.scale
def test_the_evaluation_is_within_a_tenth_of_a_real_one(glm, plan, wide, tmp_path):
    flags, peaks, plain = [*wide, "--eval-data-path", wide[3], "--eval-batch-size", 4], [], trainer.evaluate

    def measured(*args, **kwargs):
        evaluation, peak = peak_bytes(lambda: plain(*args, **kwargs))
        peaks.append(peak)
        return evaluation

    # The second evaluation finds its samples loaded. They count as the host's.
    with (
        mock.patch.object(trainer, "evaluate", measured),
        mock.patch.object(Conversations, "load", cache(Conversations.load)),
    ):
        glm(flags, "--max-new-tokens", 8, "--lora-rank", 2, "--save", tmp_path / "run")
    found = plan(flags, "--max-new-tokens", 8, "--lora-rank", 2, "--world-size", 1, "--device-memory-gib", 80)
    planned = found["bytes_per_device"]["evaluation"]
    print(f"GLM, evaluation: measured {peaks[1] >> 20} MiB, planned {planned / peaks[1] - 1:+.1%}")
    assert planned == pytest.approx(peaks[1], rel=0.1)


def test_long_answers_add_their_keys_and_values(plan, job):
    flags = [*job, "--world-size", 1, "--device-memory-gib", 80, "--eval-batch-size", 2]
    short, long = (plan(flags, "--max-new-tokens", count)["bytes_per_device"] for count in (10**5, 2 * 10**5))
    # Two rows, three layers, and for keys and values two heads of 32 in fp32.
    assert long["evaluation"] - short["evaluation"] == 10**5 * 2 * 3 * 2 * 2 * 32 * 4
    assert long["total"] == long["weights"] + long["optimizer"] + long["evaluation"]


@pytest.mark.scale
@pytest.mark.parametrize("flags", [["--recompute", *TOWER_TRAINS], ["--ep-size", 1, "--global-batch-size", 8]])
def test_skipping_like_layers_changes_no_size(plan, wide, monkeypatch, flags):
    flags = [*wide, *flags, "--world-size", 2, "--device-memory-gib", 80]
    shortened = plan(flags)["bytes_per_device"]
    monkeypatch.setattr(trace, "shorten_stacks", lambda _: None)
    assert shortened == pytest.approx(plan(flags)["bytes_per_device"], rel=0.01)


@pytest.mark.scale
def test_the_plan_follows_the_longest_sample_wherever_it_is(plan, base, tmp_path):
    def activations(*lengths):
        data = write_lines(tmp_path / "rows.jsonl", [{"query": "?", "response": "x" * length} for length in lengths])
        flags = ["--load", base, "--data-path", data, "--micro-batch-size", 1, "--global-batch-size", 4, "--no-shuffle"]
        return plan(flags, "--world-size", 2, "--device-memory-gib", 80)["bytes_per_device"]["activations"]

    hidden = activations(*[500] * 20, 1, 1, 1, 900)
    assert hidden == pytest.approx(activations(900, 1, 1, 1), rel=0.05) and hidden > 1.5 * activations(*[500] * 4)


@pytest.mark.scale
def test_the_disk_and_the_host_hold_what_was_planned(glm, plan, job, tmp_path):
    flags = [*job, "--save-interval", 2, "--keep-checkpoints", 0]
    glm(flags, "--save", tmp_path / "run")
    found = plan(flags, "--world-size", 1, "--device-memory-gib", 80, "--cpu-offload", "--host-memory-gib", 1e-3)
    for name, pattern in {"checkpoints": "checkpoints/*/*.distcp", "export": "export/*.safetensors"}.items():
        written = sum(path.stat().st_size for path in (tmp_path / "run").glob(pattern))
        written *= 4 / 3 if name == "checkpoints" else 1  # A longer run also has one that the clock asked for.
        assert found["disk_bytes"][name] == pytest.approx(written, rel=0.1)  # Small tensors have large headers.
    assert found["host_bytes_per_node"]["offloaded"] == 4 * found["parameters"] + 12 * found["trainable"]
    assert not found["fits"] and "does not fit in a node's 0.001 GiB" in found["printed"]


def test_the_advice_fits_and_has_no_flag_to_spare(plan, wide):
    flags = [*wide, "--world-size", 1, "--seq-length", 4096, "--eval-batch-size", 1, "--global-batch-size", 4]
    found = plan(flags, "--device-memory-gib", 2.4)
    (advice,) = found["advice"]
    assert not found["fits"] and advice["same_results"] and " ".join(advice["flags"]) in found["printed"]
    assert "tracing steps" in found["printed"] and "looking for flags" in found["printed"]
    assert advice["flags"] == ["--micro-batch-tokens", "2048"]  # not 1,024, and without --recompute
    followed = plan(flags, "--device-memory-gib", 2.4, advice["flags"])
    assert followed["fits"] and followed["bytes_per_device"]["total"] == advice["total"]


@pytest.mark.scale
def test_advice_to_share_rows_knows_that_a_group_gets_more_samples(plan, real):
    flags = ["--config", "lora", *real, "--world-size", 8, "--device-memory-gib", 64, "--seq-length", 65536]
    flags += ["--sample-tokens", 30000, "--global-batch-size", 8, "--eval-batch-size", 1]
    (advice,) = plan(flags)["advice"]
    assert "--cp-size" in advice["flags"] and plan(flags, advice["flags"])["fits"]


def test_a_plan_needs_no_bitsandbytes_and_names_a_batch_that_is_too_small(plan, base, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    flags = ["--load", base, "--lora-rank", 2, "--quantize", "nf4", "--seq-length", 64, "--device", "npu"]
    found = plan(flags, "--world-size", 16, "--device-memory-gib", 8)
    assert found["fits"] and not found["host_bytes_per_node"]["checkpoint"]
    assert "--global-batch-size 8 leaves some of 16 ranks idle" in found["printed"]


@contextlib.contextmanager
def running_out_of_memory():
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1 GiB free. If so, see")
    with mock.patch("tunebook.recipes.glm4v_moe.loss.next_token_loss", side_effect=error):
        yield


def test_training_warns_before_it_loads_and_repeats_the_advice_when_memory_runs_out(glm, wide, tmp_path):
    with running_out_of_memory():
        printed = glm(wide, "--device-memory-gib", 1.5, "--save", tmp_path, status=1)
    warning, _, error = printed.partition("error: CUDA out of memory. Tried to allocate 2.00 GiB.")
    assert "--recompute" in warning.partition("this job may not fit")[2].partition("trainable")[0]
    assert "--recompute\n    This needs" in error and "If so" not in error


@pytest.mark.scale
def test_running_out_of_memory_against_the_plan_gets_advice_for_less(glm, wide, tmp_path):
    flags = [*wide, "--device-memory-gib", 80, "--lora-rank", 2, "--save", tmp_path]
    printed = glm.on_ranks(2, flags, around=running_out_of_memory, status=1)
    assert "by the plan, each device needs" in printed and "--ep-size" in printed.partition("for a tenth less")[2]


@pytest.mark.scale
def test_a_copy_of_the_recipe_plans_with_its_own_code(glm, job, tmp_path):
    copy = shutil.copytree(glm.script.parent, tmp_path / "mine")
    printed = glm.shell(job, "--device-memory-gib", 8, "--save", tmp_path / "run", script=copy / "run.sh")
    assert "by the plan, each device needs" in printed


@pytest.fixture
def real(real_data):
    return ["--load", real_data / "model_meta/GLM-4.5V", "--device", "cuda", "--dtype", "bf16"]


def test_qlora_fits_one_device_of_80_gib(plan, real):
    found = plan("--config", "qlora", real, "--world-size", 1, "--device-memory-gib", 80)
    assert found["fits"] and not found["host_bytes_per_node"]["offloaded"] and found["trainable"] > 5e8


@pytest.mark.scale
@pytest.mark.parametrize(("flags", "gib"), [([], 64), (["--seq-length", 131072, "--cp-size", 8], 80)])
def test_long_samples_fit_one_node(plan, real, flags, gib):
    assert plan("--config", "long", real, flags, "--world-size", 8, "--device-memory-gib", gib)["fits"]


@pytest.mark.scale
def test_the_advice_at_the_real_sizes(plan, real):
    def advice(*flags):
        found = plan(real, *flags)
        assert not found["fits"]
        return [" ".join(each["flags"]) for each in found["advice"]]

    node = ["--world-size", 8, "--device-memory-gib", 64]
    assert advice("--config", "lora", node, "--seq-length", 32768)[0].startswith("--cp-size 2")
    assert advice("--config", "lora", node, "--ep-size", 1, "--frozen-weights", "whole")[0].count("--ep-size 8")
    one = advice("--config", "lora", "--world-size", 1, "--device-memory-gib", 80)
    assert one == ["--quantize nf4", "--cpu-offload"]
    assert advice("--config", "full", node)[0].startswith("--lora-rank 8")
    offloaded = plan("--config", "full", real, node, "--cpu-offload")["host_bytes_per_node"]["offloaded"]
    assert offloaded == pytest.approx(1.56 * 2**40, rel=0.01)
