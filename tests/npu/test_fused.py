import importlib
import json
import re
import shutil
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.helpers import (
    ROOT,
    Recipe,
    assert_same_gradients,
    assert_same_training,
    noise,
    predictions,
    read_json,
    steps,
    write_lines,
)
from tests.npu import stand_ins
from tunebook.cli.command import doctor
from tunebook.hardware import ranks
from tunebook.model.tiny import draw_tiny_weights
from tunebook.training.step import TrainStep
from tunebook.vlm.kernels import npu_fusion, npu_operators

BF16 = ["--dtype", "bf16", "--lr", 1e-5]  # larger steps would amplify any two roundings apart
LORA = ["--lora-rank", 2, "--recompute"]
EVERYTHING_TRAINS = {"glm4v_moe": ["--no-freeze-vision-encoder", "--no-freeze-projector"], "deepseek_ocr2": []}


@pytest.fixture(scope="module", params=EVERYTHING_TRAINS)
def tiny(request, tmp_path_factory):
    """A recipe and a short job for it, on a model in which the last expert of each layer gets no token."""
    name, folder = request.param, tmp_path_factory.mktemp("tiny")
    importlib.import_module(f"tunebook.recipes.{name}.model.tiny").write_tiny(folder / "base")
    config = AutoConfig.from_pretrained(folder / "base")
    config.text_config.n_routed_experts = 6
    model = AutoModelForImageTextToText.from_config(config)
    draw_tiny_weights(model)
    for layer in model.model.language_model.layers[1:]:
        if name == "glm4v_moe":
            layer.mlp.gate.e_score_correction_bias[-1] = -10
        else:  # Scores of s, 2s, -s, -2s and 0: the last is never among the best two.
            layer.mlp.gate.weight.data = torch.tensor([1, 2, -1, -2, 0, 0])[:, None] * layer.mlp.gate.weight.data[0]
    model.save_pretrained(folder / "base", save_original_format=name == "glm4v_moe")
    rows = [
        {
            "messages": [{"role": "user", "content": "<image>Read."}, {"role": "assistant", "content": "word " * n}],
            "images": [noise(folder / f"{n}.png", 60 + 70 * n, 90, n).name],
        }
        for n in range(1, 5)
    ]
    data = write_lines(folder / "rows.jsonl", rows)
    flags = ["--load", folder / "base", "--data-path", data, "--train-iters", 3, "--lr", 1e-3, "--no-shuffle"]
    return Recipe(name), [*flags, "--global-batch-size", 4, "--micro-batch-size", 2, *EVERYTHING_TRAINS[name]]


# For what does not depend on the model.
mostly_one_model = pytest.mark.parametrize(
    "tiny", ["glm4v_moe", pytest.param("deepseek_ocr2", marks=pytest.mark.scale)], indirect=True
)


def test_every_operator_that_the_source_names_has_a_stand_in():
    sources = [path.read_text() for folder in ("core", "recipes", "src") for path in (ROOT / folder).rglob("*.py")]
    assert set(re.findall(r"torch\.ops\.npu\.(\w+)", "".join(sources))) == set(stand_ins.STAND_INS)
    assert "transfer_to_npu" not in "".join(sources)


def test_the_schemas_and_meta_functions_refuse_wrong_calls(calls):
    rows, weights, ends = torch.ones(3, 4), torch.ones(2, 4, 5), torch.tensor([1, 3])
    with pytest.raises(RuntimeError, match="eps"):
        torch.ops.npu.npu_rms_norm(rows, rows[0], eps=1e-5)
    with pytest.raises(RuntimeError, match="group_type only supports"):
        torch.ops.npu_2_14_0.npu_grouped_matmul([rows.to("meta")], [weights.to("meta")], group_list=ends.to("meta"))


def test_loss_and_gradients_are_the_stock_models(tiny, calls, tmp_path, monkeypatch):
    recipe, job = tiny
    stock = AutoModelForImageTextToText.from_pretrained(job[1], experts_implementation="eager")
    accumulate, losses = TrainStep._accumulate, []

    def beside_stock(self, batch, loss_sum):
        total = accumulate(self, batch, loss_sum)
        fused_calls = calls.total()
        for sample in (sample for micro_batch in batch.micro_batches for sample in micro_batch.samples):
            ids = sample.input_ids[None]
            kinds = {"mm_token_type_ids": (ids == stock.config.image_token_id).int()} if "glm" in recipe.name else {}
            loss = stock(ids, **sample.media, **kinds, labels=ids.masked_fill(~sample.supervised, -100)).loss
            (loss * sample.count / batch.count).backward()
            losses.append(loss.item() * sample.count / batch.count)
        assert calls.total() == fused_calls
        assert_same_gradients(self.model, stock)
        assert not stock.model.language_model.layers[1].mlp.experts.down_proj.grad[-1].any()
        return total

    monkeypatch.setattr(TrainStep, "_accumulate", beside_stock)
    printed = recipe(job, "--train-iters", 1, "--save", tmp_path)
    assert "fused operators: experts, RMSNorm, rotary, packed attention" in printed
    assert steps(tmp_path) == pytest.approx([sum(losses)], abs=1e-5)
    assert all(calls[name] for name in [*stand_ins.STAND_INS, "empty expert"])


@pytest.mark.parametrize(
    ("flags", "tolerance"), [([], 1e-5), (LORA, 1e-5), ([*LORA, "--quantize", "nf4"], 1e-5), (BF16, 0.03)]
)
def test_training_and_generation_match_the_plain_path(tiny, calls, tmp_path, flags, tolerance):
    recipe, job = tiny
    flags = [*job, *flags, "--eval-data-path", job[3], "--max-new-tokens", 4, "--no-eval-first"]
    flags += ["--thinking"] * (recipe.name == "glm4v_moe")
    recipe(flags, "--no-fused-ops", "--save", tmp_path / "plain")
    assert not calls
    assert "not fusing" not in recipe(flags, "--save", tmp_path / "fused")
    assert_same_training(tmp_path / "fused", tmp_path / "plain", tolerance)
    assert "bf16" in flags or predictions(tmp_path / "fused") == predictions(tmp_path / "plain")


@contextmanager
def through_the_fused_path():
    stand_ins.install()
    npu_fusion.DEVICE_TYPE = "cpu"
    yield
    assert all(stand_ins.calls[name] for name in stand_ins.STAND_INS)
    assert any(ranks.gather(stand_ins.calls["empty expert"]))


@mostly_one_model
def test_expert_parallelism_alone_and_with_lora_on_shared_rows(tiny, tmp_path):
    recipe, job = tiny
    variants = {"full": [], "lora": ["--lora-rank", 2]}
    lines = [
        [job, flags, "--ep-size", 2, "--cp-size", 1 + bool(flags), "--save", tmp_path / f"two-{name}"]
        for name, flags in variants.items()
    ]
    recipe.on_ranks(2, *lines, around=through_the_fused_path)
    for name, flags in variants.items():
        recipe(job, flags, "--save", tmp_path / name)
        assert_same_training(tmp_path / f"two-{name}", tmp_path / name)


@pytest.mark.parametrize(
    ("limit", "operator", "reason"),
    [
        ("MOST_EXPERTS", "npu_grouped_matmul", "not fusing experts: the limits are 1 experts"),
        ("WIDEST_HEAD", "npu_rotary_mul", "not fusing rotary: its heads are wider than 1"),
        ("MOST_SEGMENTS", "npu_fusion_attention", "not fusing packed attention: a micro-batch has more than 1 samples"),
    ],
)
@mostly_one_model
def test_beyond_a_limit_it_falls_back_and_says_why(tiny, calls, tmp_path, monkeypatch, limit, operator, reason):
    recipe, job = tiny
    monkeypatch.setattr(npu_operators, limit, 1)
    assert recipe(job, "--train-iters", 1, "--save", tmp_path).count(reason) == 1
    assert not calls[operator] and calls["npu_rms_norm"]


@mostly_one_model
def test_another_activation_or_kernel_is_respected(tiny, calls, tmp_path):
    recipe, job = tiny
    base = shutil.copytree(job[1], tmp_path / "base")
    config = read_json(base / "config.json")
    config["text_config"]["hidden_act"] = "gelu"
    (base / "config.json").write_text(json.dumps(config))
    printed = recipe(job, "--load", base, "--attn-impl", "eager", "--train-iters", 1, "--save", tmp_path / "run")
    assert "their activation is gelu" in printed and "--attn-impl asks for another kernel" in printed
    assert not calls["npu_swiglu"] + calls["npu_fusion_attention"]


@mostly_one_model
def test_operators_that_do_not_suit_the_model_are_left_out(tiny, calls, tmp_path, monkeypatch):
    recipe, job = tiny
    recipe(job, "--no-fused-ops", "--save", tmp_path / "plain")
    right = npu_operators.rms_norm
    monkeypatch.setattr(npu_operators, "rms_norm", lambda norm, hidden: 1.01 * right(norm, hidden))
    assert "the fused operators do not suit this model (the loss is" in recipe(job, "--save", tmp_path / "run")
    assert steps(tmp_path / "run") == steps(tmp_path / "plain")


@pytest.mark.parametrize(("name", "reason"), [("renamed", "has no renamed"), ("repeat_kv", "does not call repeat_kv")])
@mostly_one_model
def test_a_rotary_function_that_is_gone_or_unused_is_reported(tiny, calls, tmp_path, monkeypatch, name, reason):
    recipe, job = tiny
    rotary = importlib.import_module(f"tunebook.recipes.{recipe.name}.model.parts").PARTS.fusable.rotary
    for kind in rotary:
        monkeypatch.setitem(rotary, kind, (name, npu_operators.rotary))
    assert reason in recipe(job, "--train-iters", 1, "--save", tmp_path)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_doctor_passes_the_stand_ins(calls, capsys, tmp_path, dtype):
    assert doctor(["--device", "cpu", "--dtype", dtype, "--save", str(tmp_path), "--recipes"]) == 0, capsys.readouterr()
    assert len(re.findall(r"^fused .* ok ", capsys.readouterr().out, re.MULTILINE)) == 12
    assert all(calls[name] for name in [*stand_ins.STAND_INS, "empty expert"])


@pytest.mark.parametrize("name", stand_ins.STAND_INS)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_doctor_finds_an_operator_that_is_one_percent_off(calls, capsys, monkeypatch, tmp_path, name, direction):
    right = stand_ins.STAND_INS[name]

    def wrong(*args, **kwargs):
        result = right(*args, **kwargs)
        first = result if isinstance(result, torch.Tensor) else result[0]
        if direction == "forward" or kwargs.get("group_type") == 2:
            first.data *= 1.01
        elif first.requires_grad:
            first.register_hook(lambda gradient: 1.01 * gradient)
        return result

    monkeypatch.setitem(stand_ins.STAND_INS, name, wrong)
    assert doctor(["--device", "cpu", "--save", str(tmp_path), "--recipes"]) == 1
    assert re.search(r"wrong or failing on cpu: fused .*--no-fused-ops", capsys.readouterr().err)
