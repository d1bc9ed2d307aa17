"""Where LoRA goes, its dropout and scale, each part's learning rate, and the routers' biases."""

import re
from functools import partial

import pytest
import torch
from peft import PeftModel

from tests.adapters import stock_model
from tests.glm4v_moe import stock
from tests.helpers import assert_same_training, read_json, read_lines, steps, tensors

BIAS = "model.language_model.layers.{}.mlp.gate.e_score_correction_bias"
ATTENTION, MLP = r"language_model.*\.self_attn\..*weight", r"language_model.*\.mlp\.(shared_experts\.)?\w+_proj\.weight"


def assert_peft_agrees(run, base, chats):
    """Returns the names of the base's tensors that the adapter changes."""
    adapted = PeftModel.from_pretrained(stock_model(base), run / "export").eval()
    results = stock.losses(adapted, stock.load(base)[1], read_lines(chats), chats.parent)
    expected = sum(loss.item() * count for loss, count in results) / sum(count for _, count in results)
    assert read_json(run / "eval.json")["loss"] == pytest.approx(expected, abs=1e-5)
    before, after = stock_model(base).state_dict(), adapted.merge_and_unload().state_dict()
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.fixture
def lora(job, chats, tmp_path):
    evaluation = ["--eval-data-path", chats, "--no-eval-first", "--max-new-tokens", 1, "--save", tmp_path / "run"]
    return [*job, "--lora-rank", 2, "--lr", 1e-2, "--train-iters", 2, *evaluation]


@pytest.mark.parametrize(
    ("flags", "changed"),
    [
        (["attention", "--lora-dropout", 0.3], ATTENTION),
        (["mlp", "--use-rslora"], MLP),
        (["experts", "attention", "--use-rslora", "--lora-dropout", 0.3], rf"\.experts\.|{ATTENTION}"),
        (["tower", "projector"], r"visual\.(blocks.*(qkv|proj)|merger.*proj)\.weight"),
        (["layers.1.mlp.experts.down", "layers.?.self_attn.q"], r"1\.mlp\.experts\.down|q_proj\.weight"),
    ],
)
def test_the_targets_alone_change_and_peft_loads_the_export(glm, lora, base, chats, tmp_path, flags, changed):
    glm(lora, "--lora-targets", flags)
    expected = {name for name in stock_model(base).state_dict() if re.search(changed, name)}
    assert assert_peft_agrees(tmp_path / "run", base, chats) == expected
    assert read_json(tmp_path / "run/export/adapter_config.json")["use_rslora"] == ("--use-rslora" in flags)


def test_dropout_changes_training_and_repeats_when_recomputed_or_resumed(glm, job, tmp_path):
    flags = [*job, "--lora-rank", 2, "--lr", 1e-2]
    glm(flags, "--save", tmp_path / "none")
    glm(flags, "--lora-dropout", 0.5, "--save", tmp_path / "dropout")
    for stop in (["--stop-at-step", 2], []):
        glm(flags, "--lora-dropout", 0.5, "--recompute", stop, "--save", tmp_path / "again")
    assert_same_training(tmp_path / "again", tmp_path / "dropout", tolerance=1e-6)
    assert abs(steps(tmp_path / "none")[-1] - steps(tmp_path / "dropout")[-1]) > 1e-3


def test_a_parts_first_step_is_as_long_as_its_own_rate(glm, job, base, tmp_path):
    rates = ["projector=3e-4", "language_model=2e-3", "self_attn=0"]
    flags = ["--train-iters", 1, "--warmup-ratio", 0, "--weight-decay", 0, "--lr-schedule", "constant"]
    glm(job, flags, "--no-freeze-projector", "--part-lr", rates, "--save", tmp_path)
    before, after = tensors(base), tensors(tmp_path / "export")
    for part, rate in {
        "merger": 3e-4,
        "downsample": 3e-4,
        "mlp.experts": 2e-3,
        "self_attn": 0,
        "lm_head": 1e-3,
    }.items():
        moved = max((after[name] - before[name]).abs().max().item() for name in before if part in name)
        assert moved == pytest.approx(rate, rel=1e-2), part  # AdamW's first step is the rate times a sign.


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lora-targets", "attention"], "--lora-targets needs --lora-rank"),
        (["--lora-rank", 2, "--lora-targets", "attention", "atention"], "atention matches no"),
        (["--lora-rank", 2, "--lora-targets", "experts", "--lora-dropout", 0.1], "does not apply to routed experts"),
        (["--lora-rank", 2, "--lora-dropout", 1], "below 1"),
        (["--part-lr", "vision_encoder=1e-5"], "matches nothing that trains"),
        *((["--part-lr", entry], "PATTERN=LR") for entry in ("lm_head", "lm_head=-1", "lm_head=nan", "=1", "a=1e999")),
    ],
)
def test_a_control_without_an_effect_is_refused(glm, job, tmp_path, flags, cause):
    assert cause in glm.refuses(job, flags, "--save", tmp_path)


def test_an_adapter_keeps_its_targets_and_its_scale(glm, lora, tmp_path):
    glm(lora, "--lora-targets", "attention")
    assert "--use-rslora was false" in glm.refuses(lora, "--lora-targets", "attention", "--use-rslora")
    assert "trained other parameters" in glm.refuses(lora, "--lora-targets", "mlp", "--train-iters", 9)
    further = [*lora, "--load", tmp_path / "run", "--save", tmp_path / "further"]
    assert "other targets" in glm.refuses(further, "--lora-targets", "mlp")
    assert "without rsLoRA" in glm.refuses(further, "--use-rslora")
    glm(further, "--lora-targets", "attention")


def test_biases_move_against_the_load_of_the_whole_step(glm, job, base, chats, tmp_path):
    flags = [*job, "--train-iters", 1, "--router-bias-rate", 0.25, "--recompute", "--micro-batch-size", 1]
    glm(flags, "--save", tmp_path / "one")
    # One of the two ranks has to add stand-ins.
    glm.on_ranks(2, [flags, "--no-balance", "--save", tmp_path / "two"])

    (model, processor), counts = stock.load(base), torch.zeros(3, 8)

    def count(number, _router, _inputs, outputs):
        counts[number] += outputs[2].flatten().bincount(minlength=8)

    for number in (1, 2):
        model.model.language_model.layers[number].mlp.gate.register_forward_hook(partial(count, number))
    stock.losses(model, processor, read_lines(chats)[:4], chats.parent)
    for run in ("one", "two"):
        for number in (1, 2):
            expected = 0.25 * (counts[number].mean() - counts[number]).sign()
            assert expected.any() and torch.equal(tensors(tmp_path / run / "export")[BIAS.format(number)], expected)


def test_moved_biases_survive_resuming_and_go_with_an_adapter(glm, lora, base, chats, tmp_path):
    glm(lora, "--router-bias-rate", 0.25, "--stop-at-step", 1)
    glm(lora)
    assert BIAS.format(1) in assert_peft_agrees(tmp_path / "run", base, chats)
    glm("export", "--load", tmp_path / "run", "--merge", "--save", tmp_path / "merged")
    assert tensors(tmp_path / "merged")[BIAS.format(1)].abs().max() == 0.25
