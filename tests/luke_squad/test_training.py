import numpy as np
import pytest
import torch

from tests.helpers import (
    assert_same_gradients,
    assert_same_training,
    changed_tensors,
    predictions,
    read_json,
    steps,
    tensors,
    write_lines,
)
from tests.luke_squad import stock
from tunebook.recipes.luke_squad.config import Config
from tunebook.recipes.luke_squad.data import open_windows
from tunebook.recipes.luke_squad.loss import span_losses
from tunebook.recipes.luke_squad.model import packing
from tunebook.recipes.luke_squad.model.loading import load_model
from tunebook.recipes.luke_squad.model.packing import SpanLogits
from tunebook.recipes.luke_squad.model.pretrained import describe_pretrained
from tunebook.recipes.luke_squad.trainer import undo_bias_correction
from tunebook.sources.models import find_source

CPU = torch.device("cpu")


@pytest.mark.parametrize("entities", ["most windows", "as on a GPU", "no window", "plain attention", "turned off"])
def test_packed_logits_loss_and_gradients_are_the_stock_models(base, voyages, monkeypatch, entities):
    if entities == "as on a GPU":
        monkeypatch.setattr(packing, "_attend_in_two_parts", packing._attend_at_double_width)
    config, source = Config(device="cpu", entities=entities != "turned off"), find_source(str(base))
    pretrained = describe_pretrained(config, source)
    dataset = open_windows(voyages, pretrained, config, training=True)
    model, reference = (load_model(config, source, pretrained, training=True).model.eval() for _ in range(2))
    for layer in [*model.luke.encoder.layer, *reference.luke.encoder.layer]:
        layer.attention.self.use_entity_aware_attention = entities != "plain attention"
    windows = [dataset.load(index, 0) for index in range(12)]
    for window in windows if entities == "no window" else windows[1::5]:
        window.entities = window.entities[:0]
    windows[0].input_ids, windows[0].tokens = np.tile(windows[0].input_ids, 2), 2 * windows[0].tokens

    packed, targets = dataset.collate(windows, CPU)
    assert len(packed.grids) > 1 and not packed.grids[1].is_filled.all()
    logits = SpanLogits(model)(packed)
    (span_losses(logits, targets).sum() / 12).backward()
    expected = 0
    for row, window in enumerate(windows):
        start, end = (torch.tensor([position]) for position in window.answer)
        output = reference(**stock.inputs(window), start_positions=start, end_positions=end)
        torch.testing.assert_close(logits[:, row, : window.tokens], torch.cat([output.start_logits, output.end_logits]))
        expected += output.loss / 12
    expected.backward()
    torch.testing.assert_close(span_losses(logits, targets).sum() / 12, expected)
    assert_same_gradients(model, reference)
    # A weight without a gradient would miss its decay, in some micro-batch sizes only.
    assert (model.luke.entity_embeddings.LayerNorm.weight.grad is None) == (entities == "turned off")


@pytest.fixture(scope="module")
def runs(luke, job, voyages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    flags = [*job, "--eval-data-path", voyages, "--eval-batch-size", 11]
    luke(flags, "--save", folder / "one")
    luke.on_ranks(
        2,
        [flags, "--save", folder / "two"],
        [flags, "--micro-batch-size", 1, "--recompute", "--save", folder / "accumulated"],
        [flags, "--global-batch-size", 22, "--data-path", one_question(folder), "--save", folder / "idle rank"],
    )
    luke(flags, "--global-batch-size", 22, "--data-path", folder / "single.jsonl", "--save", folder / "single")
    return folder


def one_question(folder):
    row = {"question": "Where?", "context": "In Oslo.", "answers": {"text": ["Oslo"], "answer_start": [3]}}
    return write_lines(folder / "single.jsonl", [row])


@pytest.mark.parametrize(("one", "two"), [("one", "two"), ("one", "accumulated"), ("single", "idle rank")])
def test_two_ranks_match_one(runs, one, two):
    assert_same_training(runs / one, runs / two)
    assert predictions(runs / one) == predictions(runs / two) and len(predictions(runs / two)) == 12


def test_the_entity_table_stays_bit_identical(runs, base):

    before, after = tensors(base), tensors(runs / "two/export")
    unchanged = {name for name in before if torch.equal(before[name], after[f"luke.{name}"])}
    assert "entity_embeddings.entity_embeddings.weight" in unchanged
    assert not any("layer.0" in name or "dense" in name for name in unchanged if name.endswith("weight"))


def test_resuming_with_dropout_is_exact(luke, job, tmp_path):
    flags = [*job, "--dropout", 0.2, "--num-workers", 1]
    luke(flags, "--save", tmp_path / "whole")
    luke(flags, "--save", tmp_path / "parts", "--stop-at-step", 1)
    luke("export", "--load", tmp_path / "parts", "--save", tmp_path / "early")
    luke(flags, "--save", tmp_path / "parts")
    assert steps(tmp_path / "whole") == steps(tmp_path / "parts")
    assert not changed_tensors(tmp_path / "whole/export", tmp_path / "parts/export")
    assert changed_tensors(tmp_path / "early", tmp_path / "parts/export")
    assert read_json(tmp_path / "whole/export/config.json")["hidden_dropout_prob"] == 0.2


@pytest.mark.parametrize("preset", ["base", "large"])
def test_published_presets_run(luke, job, tmp_path, preset):
    luke("--config", preset, job, "--dtype", "bf16", "--save", tmp_path)
    settings = read_json(tmp_path / "args.json")["settings"]
    assert (settings["adam_beta2"], settings["bias_correction"], settings["clip_grad"]) == (0.98, False, 0)


def test_the_rate_factor_gives_adam_without_bias_correction():
    config, weight = Config(adam_beta2=0.98), torch.zeros(3, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.AdamW([weight], betas=(0.9, 0.98), eps=1e-12, weight_decay=0)
    expected, mean, square = torch.zeros_like(weight), 0, 0
    for step in range(1, 6):
        weight.grad = torch.tensor([step, -1, 0.3 * step**2], dtype=torch.float64)
        optimizer.param_groups[0]["lr"] = 0.1 * undo_bias_correction(step, config)
        optimizer.step()
        mean, square = 0.9 * mean + 0.1 * weight.grad, 0.98 * square + 0.02 * weight.grad**2
        expected -= 0.1 * mean / square.sqrt()
    torch.testing.assert_close(weight.detach(), expected)
