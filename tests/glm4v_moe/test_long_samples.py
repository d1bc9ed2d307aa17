"""Context parallelism trains, scores and generates as one process does."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.helpers import assert_same_training, figures, noise, predictions, read_lines, steps, tensors, write_lines
from tunebook.hardware import ranks
from tunebook.vlm import token_log_probabilities
from tunebook.vlm.inputs import images as pictures
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.objectives import loss

TOWER_TRAINS = ["--no-freeze-vision-encoder", "--no-freeze-projector"]
VARIANTS = {
    "whole": [*TOWER_TRAINS, "--micro-batch-size", 1, "--router-aux-loss", 1, "--router-bias-rate", 0.01],
    "packed": ["--lora-rank", 3, "--quantize", "nf4", "--recompute", "--loss-type", "sample", "--cache-vision"],
    "head": ["--lora-rank", 3, "--lora-targets", "lm_head", "tower", "--recompute"],
}


@pytest.fixture(scope="module")
def pages(chats):
    """The first rows are mostly pictures, with a short answer. The last is shorter than four ranks can share evenly."""
    images = [noise(chats.parent / f"page-{n}.png", 112, 112 - 28 * (n % 2), n).name for n in range(5)]
    rows = [{"query": "<image>" * count + "?", "response": "ok", "images": images[:count]} for count in (5, 3, 2)]
    return write_lines(chats.parent / "pages.jsonl", [*rows, *read_lines(chats)[:4], {"query": "?", "response": "a"}])


@pytest.fixture(scope="module")
def flags(job, pages):
    return [*job, "--data-path", pages, "--eval-data-path", pages, "--no-eval-first", "--eval-batch-size", 3]


@pytest.fixture(scope="module")
def alone(glm, flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    for name, variant in VARIANTS.items():
        glm(flags, variant, "--save", folder / name)
    return folder


@contextlib.contextmanager
def requiring_the_hard_cases():
    seen, narrow, forward = set(), pictures.Images.narrow, loss._ChunkedHead.forward

    def narrowed(self, *args):
        is_left = narrow(self, *args)
        for piece in self._pieces:
            seen.add({0: "no image", piece.tokens: "whole"}.get(len(range(piece.tokens)[piece.wanted]), "cut image"))
        return is_left

    def scored(head, rows, targets=None, weights=None):
        seen.update(() if targets is None else ["supervised" if len(rows) else "nothing supervised"])
        return forward(head, rows, targets, weights)

    with (
        mock.patch.object(pictures.Images, "narrow", narrowed),
        mock.patch.object(loss._ChunkedHead, "forward", scored),
    ):
        yield
    assert set().union(*ranks.gather(seen)) >= {"no image", "cut image", "nothing supervised"}


def assert_matches(run, one):
    assert_same_training(run, one)
    assert steps(run, "expert_max_load") == pytest.approx(steps(one, "expert_max_load"))
    assert predictions(run) == predictions(one)
    assert figures(run) == pytest.approx(figures(one), abs=1e-4)
    torch.testing.assert_close(tensors(run / "export"), tensors(one / "export"), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("count", "meshes"),
    [
        (2, {"whole": [2, "--ep-size", 2], "packed": [2], "head": [2, "--ep-size", 1, "--frozen-weights", "sharded"]}),
        # Four ranks share two key heads.
        pytest.param(4, {"whole": [4, "--ep-size", 2], "packed": [4, "--ep-size", 4]}, marks=pytest.mark.scale),
        pytest.param(4, {"whole": [2, "--ep-size", 4], "head": [2, "--shard-size", 2]}, marks=pytest.mark.scale),
    ],
)
def test_ranks_that_share_rows_match_one_process(glm, flags, alone, tmp_path, count, meshes):
    lines = ([flags, VARIANTS[name], "--cp-size", mesh, "--save", tmp_path / name] for name, mesh in meshes.items())
    glm.on_ranks(count, *lines, around=requiring_the_hard_cases)
    for name in meshes:
        assert_matches(tmp_path / name, alone / name)


def coupled_loss(model, samples, dtype):
    """Each token's gradient depends on the others, as in a preference loss."""
    return token_log_probabilities(Loaded(model, dtype, None, set()), samples).sum().square() / 100


def with_coupled_loss():
    return mock.patch("tunebook.recipes.glm4v_moe.loss.next_token_loss", coupled_loss)


def test_an_objective_sees_the_tokens_of_all_ranks(glm, job, pages, tmp_path):
    flags = [*job, "--data-path", pages, "--micro-batch-size", 1, "--train-iters", 2]
    glm.on_ranks(2, [flags, "--cp-size", 2, "--save", tmp_path / "two"], around=with_coupled_loss)
    with with_coupled_loss():
        glm(flags, "--save", tmp_path / "one")
    assert_same_training(tmp_path / "two", tmp_path / "one")


def test_what_cannot_be_spread_is_refused(glm, job, tmp_path):
    assert "--cp-size 2 does not divide the 1 rank" in glm.refuses(job, "--cp-size", 2, "--save", tmp_path)
    assert "needs --attn-impl sdpa" in glm.refuses(job, "--cp-size", 2, "--attn-impl", "eager")
    plan = ["plan", *job[:2], "--world-size", 3, "--device-memory-gib", 2]
    assert "does not divide the decoder's 4 attention heads" in glm.refuses(plan, "--cp-size", 3)
