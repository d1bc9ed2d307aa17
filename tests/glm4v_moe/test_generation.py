"""Evaluation that grows with neither the model nor the longest row."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.glm4v_moe import stock
from tests.glm4v_moe.opened import conversations
from tests.helpers import figures, predictions, read_json, read_lines, write_lines
from tunebook.recipes.glm4v_moe import evaluate
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.model.parts import load_model
from tunebook.sources.models import find_source
from tunebook.training.evaluation_pass import evaluating
from tunebook.training.metrics import scores_in
from tunebook.vlm.generation.decoding import generate


def watch_passes(model):
    """The rows, the tokens and the mask of each pass of generation."""
    passes = []

    def note(_module, _args, kwargs):
        if kwargs.get("cache") is not None:
            passes.append((*kwargs["inputs_embeds"].shape[:2], kwargs.get("attention_mask")))

    model.model.language_model.register_forward_pre_hook(note, with_kwargs=True)
    return passes


def test_finished_rows_leave_the_batch_and_the_others_do_not_notice(base, chats):
    (reference, processor), config = stock.load(base), Config(device="cpu")
    model = load_model(config, find_source(str(base)), training=False).model
    dataset = conversations(chats, processor, config, training=False)
    samples, passes, stop = [dataset.load(index, 0) for index in range(4)], watch_passes(model), 0
    lengths = torch.tensor([1, 7, 0, 3])

    def stop_at_lengths(written, scores):
        scores[:, stop] = torch.where(lengths == written.shape[1], torch.inf, -torch.inf)
        return scores

    with evaluating(model, torch.float32):
        options = {"stop_tokens": [stop], "max_new_tokens": 6, "score_filter": stop_at_lengths}
        outputs = generate(model, samples, torch.float32, **options)
    assert [rows for rows, *_ in passes] == [4, 3, 2, 2, 1, 1]
    assert [output.stopped for output in outputs] == [True, False, True, True]
    for row, output, length in zip(read_lines(chats), outputs, lengths, strict=False):
        batch = stock.inputs(processor, row, chats.parent, prompt_only=True)
        alone = reference.generate(
            **batch, max_new_tokens=6, do_sample=False, suppress_tokens=[stop], eos_token_id=stop
        )
        assert output.tokens == alone[0, batch["input_ids"].shape[1] :][:length].tolist()


def test_a_long_row_goes_alone_and_without_a_mask(glm, base, tmp_path, monkeypatch):
    lengths = [10, 200, 3000, 12, 210, 14]
    data = write_lines(tmp_path / "a.jsonl", [{"query": "x" * n, "response": "y"} for n in lengths])
    flags = ["eval", "--load", base, "--eval-data-path", data, "--max-new-tokens", 2]
    glm(flags, "--eval-batch-size", 1, "--save", tmp_path / "alone")
    watched = []

    def load_and_watch(*args, **kwargs):
        watched.append(watch_passes((loaded := load_model(*args, **kwargs)).model))
        return loaded

    monkeypatch.setattr(evaluate, "load_model", load_and_watch)
    glm(flags, "--eval-batch-tokens", 500, "--save", tmp_path / "grouped")
    prompts = [each for each in watched[0] if each[1] > 1]
    assert [(rows, tokens // 100, mask is None) for rows, tokens, mask in prompts] == [
        (1, 30, True),
        (2, 2, False),
        (3, 0, False),
    ]
    assert predictions(tmp_path / "grouped") == predictions(tmp_path / "alone")
    assert figures(tmp_path / "grouped") == pytest.approx(figures(tmp_path / "alone"))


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
