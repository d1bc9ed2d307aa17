"""Evaluation that grows with neither the model nor the longest row."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from tests.helpers import predictions, read_json, read_lines
from tunebook.recipes.glm4v_moe import evaluate
from tunebook.training.metrics import scores_in


def test_training_generates_for_a_fixed_few_and_scores_the_loss_on_all(glm, job, chats, tmp_path):
    def evaluations(name, *flags):
        glm(job, "--eval-data-path", chats, "--eval-interval", 2, *flags, "--save", tmp_path / name)
        return [scores for scores in map(scores_in, read_lines(tmp_path / name / "metrics.jsonl")) if scores]

    everything, few, none = evaluations("all"), *(evaluations(str(n), "--eval-generate", n) for n in (3, 0))
    assert [scores.get("samples") for scores in few + none] == [3, 3, 3, 11, None, None, None, 11]
    for found in (few, none):
        assert [scores["loss"] for scores in found] == pytest.approx([each["loss"] for each in everything], abs=1e-5)
    assert predictions(tmp_path / "3") == predictions(tmp_path / "all")

    ranked = evaluations("best", "--eval-generate", 3, "--export-best", "exact_match")
    assert {scores["samples"] for scores in ranked} == {3} and read_json(tmp_path / "best/eval.json")["samples"] == 11
    assert "needs generated answers" in glm.refuses(job, "--eval-generate", 0, "--export-best", "exact_match")


@contextlib.contextmanager
def counting_gathers():
    """Appends the number of all-gathers in each evaluation to a file."""
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    plain = evaluate.evaluate

    def counted(*args, **kwargs):
        with mock.patch.object(dist, name, wraps=getattr(dist, name)) as gather:
            result = plain(*args, **kwargs)
        with Path(os.environ["GATHERS"] + os.environ["RANK"]).open("a") as file:
            print(gather.call_count, file=file)
        return result

    with mock.patch.object(evaluate, "evaluate", counted):
        yield


def test_an_evaluation_gathers_each_weight_once_where_all_fit(glm, base, chats, tmp_path, monkeypatch):
    monkeypatch.setenv("GATHERS", str(tmp_path / "gathers"))
    flags = ["eval", "--load", base, "--eval-data-path", chats, "--eval-batch-size", 2, "--max-new-tokens", 5]
    sharded = [*flags, "--ep-size", 1, "--frozen-weights", "sharded"]
    variants = {"whole": flags, "once": sharded, "tight": [*sharded, "--device-memory-gib", 1e-4]}
    glm.on_ranks(2, *([each, "--save", tmp_path / name] for name, each in variants.items()), around=counting_gathers)
    whole, once, tight = map(int, (tmp_path / "gathers0").read_text().split())
    assert whole == 0 and once == 4 + 5 + 1  # the tower's units, the decoder's, and the root
    assert tight > 5 * once
    assert predictions(tmp_path / "whole") == predictions(tmp_path / "once") == predictions(tmp_path / "tight")
