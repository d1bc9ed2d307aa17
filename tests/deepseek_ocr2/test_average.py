"""`export --average`, against the mean of what peft and transformers load."""

import pytest
import torch
from peft import PeftModel

from tests.adapters import stock_model
from tests.helpers import changed_tensors, tensors


def mean_of(states):
    return {name: torch.stack([state[name] for state in states]).mean(dim=0) for name in states[0]}


@pytest.mark.parametrize("scale", ["--no-use-rslora", "--use-rslora"])
def test_the_mean_of_adapters_is_the_mean_of_their_updates(ocr, job, base, tmp_path, scale):
    def merged(adapter):
        return PeftModel.from_pretrained(stock_model(base), adapter).merge_and_unload().state_dict()

    flags = [*job, "--lora-rank", 2, scale, "--lr", 2e-2, "--train-iters", 2]
    ocr(flags, "--seed", 1, "--save", first := tmp_path / "first")
    ocr(flags, "--train-part", "lm_head", "--save", second := tmp_path / "second")
    members = [first, second / "checkpoints/step-2"]
    ocr("export", "--average", members, "--save", tmp_path / "mean")
    ocr("export", "--average", members, "--merge", "--save", tmp_path / "whole")
    expected = mean_of([merged(run / "export") for run in (first, second)])
    torch.testing.assert_close(merged(tmp_path / "mean"), expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(stock_model(tmp_path / "whole").state_dict(), expected, atol=1e-6, rtol=0)
    assert "second/checkpoints/step-2" in (tmp_path / "mean/README.md").read_text()

    ocr("export", "--load", tmp_path / "mean", "--merge", "--save", tmp_path / "again")
    torch.testing.assert_close(tensors(tmp_path / "again"), tensors(tmp_path / "whole"), atol=1e-6, rtol=0)
    assert "rank or scale" in ocr.refuses("export", "--average", first, tmp_path / "mean", "--save", tmp_path / "no")
    assert "made from" in ocr.refuses("export", "--average", first, second, "--save", second / "export")


def test_the_mean_of_whole_models_leaves_frozen_weights_as_they_are(ocr, job, base, tmp_path):
    runs = [tmp_path / name for name in ("a", "b", "c")]
    for steps, run in enumerate(runs, start=1):
        ocr(job, "--freeze-tokenizer", "--freeze-vis-encoder", "--train-iters", steps, "--save", run)
    ocr("export", "--average", runs[0], runs[1] / "checkpoints/step-2", runs[2], "--save", tmp_path / "mean")
    torch.testing.assert_close(tensors(tmp_path / "mean"), mean_of([tensors(run / "export") for run in runs]))
    assert changed_tensors(base, tmp_path / "mean") == changed_tensors(base, runs[2] / "export")
    assert "two or more" in ocr.refuses("export", "--average", runs[0], "--save", tmp_path / "no")
