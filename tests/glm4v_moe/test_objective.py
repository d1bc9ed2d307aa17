"""An objective of the recipe's own, on per-token log-probabilities; and the plain path behind the fast one."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.glm4v_moe import stock
from tests.glm4v_moe.opened import conversations
from tests.helpers import assert_same_training, predictions, read_lines, steps
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.model.parts import load_model
from tunebook.sources import find_source
from tunebook.vlm import token_log_probabilities
from tunebook.vlm.building import self_check


def stock_scores(model, processor, rows, folder):
    scores = []
    for batch in (stock.inputs(processor, row, folder) for row in rows):
        labels = stock.labels(processor, batch["input_ids"])[0, 1:]
        logits = model(**batch).logits[0, :-1][labels != -100]
        scores.append(logits.log_softmax(dim=1).gather(1, labels[labels != -100, None])[:, 0])
    return torch.cat(scores)


def focal(scores):
    return -((1 - scores.exp()) ** 2 * scores).sum()


class LogitRows(TorchDispatchMode):
    """The most rows of any tensor that is as wide as the vocabulary."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.most = vocabulary, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (self.vocabulary,) and not function.is_view:
            self.most = max(self.most, result.numel() // self.vocabulary)
        return result


@pytest.mark.parametrize("freeze_part", [(), ("lm_head",)])
def test_scores_and_any_gradient_of_them_are_the_stock_ones(base, chats, freeze_part, monkeypatch):
    reference, processor = stock.load(base)
    expected = stock_scores(reference, processor, read_lines(chats)[:4], chats.parent)
    (focal(expected) / len(expected)).backward()

    config = Config(device="cpu", freeze_projector=False, freeze_part=freeze_part)
    loaded = load_model(config, find_source(str(base)), training=True)
    dataset = conversations(chats, processor, config)
    monkeypatch.setattr("tunebook.vlm.objectives.loss.LOGITS_PER_CHUNK_ON_CPU", 7 * len(processor.tokenizer))
    with LogitRows(len(processor.tokenizer)) as logits:
        scores = token_log_probabilities(loaded, [dataset.load(index, 0) for index in range(4)])
        (focal(scores) / len(scores)).backward()
    assert logits.most == 7 < len(scores)
    torch.testing.assert_close(scores, expected, atol=5e-5, rtol=0)
    for name, weight in loaded.model.named_parameters():
        if weight.requires_grad:
            torch.testing.assert_close(weight.grad, reference.get_parameter(name).grad, atol=1e-5, rtol=0)


@contextlib.contextmanager
def only_the_plain_path():
    plain = {self_check.FastPaths(packing=False, chunked_loss=False): "plain"}
    with mock.patch.object(self_check, "CANDIDATES", plain):
        yield


def test_the_plain_path_trains_as_the_fast_one_does(glm, job, chats, tmp_path):
    flags = [*job, "--eval-data-path", chats, "--no-eval-first", "--no-freeze-projector", "--micro-batch-size", 2]
    flags += ["--router-aux-loss", 1, "--no-balance"]
    glm.on_ranks(2, [flags, "--save", tmp_path / "fast"])
    assert "this run is plain" in glm.on_ranks(2, [flags, "--save", tmp_path / "plain"], around=only_the_plain_path)
    assert_same_training(tmp_path / "plain", tmp_path / "fast", tolerance=1e-5)
    assert steps(tmp_path / "plain", "expert_max_load") == steps(tmp_path / "fast", "expert_max_load")
    assert predictions(tmp_path / "plain") == predictions(tmp_path / "fast")
