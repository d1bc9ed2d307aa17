"""Every mesh trains as one process does."""

import shutil
import time

import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import assert_same_training, predictions, read_json, steps, tensors

MESHES_OF_TWO = {
    "experts": ["--ep-size", 2],
    "replicas": ["--shard-size", 1],
    "offload": ["--cpu-offload", "--micro-batch-size", 1, "--ep-size", 1],
    "prefetch": ["--no-reshard-after-forward", "--prefetch", 2, "--ep-size", 1, "--frozen-weights", "sharded"],
    "recomputed experts": ["--ep-size", 2, "--recompute", "--prefetch", 1, "--cpu-offload"],
}
MESHES_OF_FOUR = {
    "hybrid": ["--shard-size", 2, "--ep-size", 1],
    "sharded experts": ["--ep-size", 2],
    "hybrid experts": ["--shard-size", 2, "--ep-size", 2],
    "all experts": [],
}
LORA = ["--lora-rank", 3]
LORA_MESHES_OF_FOUR = {
    "lora, whole experts": ["--ep-size", 2],
    "lora, sharded experts": ["--ep-size", 2, "--frozen-weights", "sharded"],
    "lora, hybrid": ["--shard-size", 2],
}


@pytest.fixture(scope="module")
def lopsided(job, base, chats, tmp_path_factory):
    """In the first expert layer no token ever goes to the upper half, so whole ranks get none."""
    folder = shutil.copytree(base, tmp_path_factory.mktemp("lopsided") / "base")
    bias = {"model.language_model.layers.1.mlp.gate.e_score_correction_bias": torch.tensor([7.0] * 4 + [0.0] * 4)}
    save_file(tensors(base) | bias, folder / "model.safetensors")
    return [*job, "--load", folder, "--no-freeze-projector", "--eval-data-path", chats, "--no-eval-first"]


@pytest.fixture(scope="module")
def runs(glm, lopsided, tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    glm(lopsided, "--save", folder / "one")
    glm(lopsided, LORA, "--save", folder / "one lora")
    glm.on_ranks(
        2,
        *([lopsided, flags, "--save", folder / name] for name, flags in MESHES_OF_TWO.items()),
        [lopsided, LORA, "--ep-size", 2, "--save", folder / "lora"],
        [lopsided, LORA, "--stop-at-step", 1, "--save", folder / "lora moved"],
        [lopsided, LORA, "--stop-at-step", 3, "--ep-size", 2, "--shard-size", 2, "--save", folder / "lora moved"],
        [lopsided, "--dtype", "bf16", "--ep-size", 2, "--save", folder / "bf16"],
        [lopsided, "--stop-at-step", 1, "--ep-size", 1, "--save", folder / "moved"],
        [lopsided, "--stop-at-step", 3, "--ep-size", 2, "--save", folder / "moved"],
    )
    shutil.copytree(folder / "moved", folder / "moved to four")
    glm(lopsided, "--save", folder / "moved")
    glm(lopsided, LORA, "--save", folder / "lora moved")
    return folder


def assert_matches(run, one):
    assert min(steps(run, "experts_idle")) >= 25
    assert_same_training(run, one)
    assert predictions(run) == predictions(one)
    torch.testing.assert_close(tensors(run / "export"), tensors(one / "export"), atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", [*MESHES_OF_TWO, "lora", "moved", "lora moved"])
def test_meshes_of_two_match_one_process(runs, name):
    assert_matches(runs / name, runs / ("one lora" if "lora" in name else "one"))


@pytest.mark.scale
def test_meshes_of_four_match_one_process(glm, lopsided, runs):
    moved = [*lopsided, "--save", runs / "moved to four"]
    glm.on_ranks(
        4,
        *([lopsided, flags, "--save", runs / name] for name, flags in MESHES_OF_FOUR.items()),
        *([lopsided, LORA, flags, "--save", runs / name] for name, flags in LORA_MESHES_OF_FOUR.items()),
        [moved, "--ep-size", 2, "--stop-at-step", 4],
        [moved, "--shard-size", 2],
    )
    for name in [*MESHES_OF_FOUR, *LORA_MESHES_OF_FOUR, "moved to four"]:
        assert_matches(runs / name, runs / ("one lora" if "lora" in name else "one"))


def test_the_log_gives_the_chosen_mesh(runs):
    assert (
        "expert parallelism over 2 ranks (--shard-size 2 --ep-size 2 --frozen" in (runs / "moved/train.log").read_text()
    )
    assert (
        "no expert parallelism (--shard-size 2 --ep-size 1 --frozen-weights whole)"
        in (runs / "lora moved/train.log").read_text()
    )


def test_experts_in_bf16_follow_fp32(runs):
    assert_same_training(runs / "bf16", runs / "one", tolerance=0.03)


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--ep-size", 2], "--ep-size 2 does not"), (["--shard-size", 3], "--shard-size 3")]
)
def test_an_impossible_mesh_is_refused(glm, job, tmp_path, flags, cause):
    assert cause in glm.refuses(job, flags, "--save", tmp_path)


@pytest.mark.scale
def test_plan_of_the_real_config(glm, real_data, tmp_path):
    def plan(*flags):
        glm(
            "plan",
            "--load",
            real_data / "model_meta/GLM-4.5V",
            *("--device", "cuda", "--dtype", "bf16"),
            "--device-memory-gib",
            64,
            *flags,
            "--save",
            tmp_path,
        )
        return read_json(tmp_path / "plan.json")

    started = time.monotonic()
    full = plan("--world-size", 8, "--recompute", "--global-batch-size", 3)
    assert time.monotonic() - started < 30
    assert full["parameters"] == 107_710_927_360 and not full["fits"]
    assert full["bytes_per_device"]["optimizer"] == 2 * full["bytes_per_device"]["gradients"] == full["trainable"]
    assert plan("--world-size", full["fewest_devices"], "--recompute")["fits"]
    assert not plan("--world-size", full["fewest_devices"] - 1, "--recompute")["fits"]
    assert plan("--world-size", 8, "--recompute", "--lora-rank", 8)["fits"]
    assert "128 experts must divide" in glm.refuses(
        "plan",
        "--load",
        real_data / "model_meta/GLM-4.5V",
        "--world-size",
        24,
        "--ep-size",
        8,
        "--device-memory-gib",
        64,
    )
