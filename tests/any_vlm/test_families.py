"""Each family against its stock model, through its own processor."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from tests.any_vlm import families
from tests.helpers import (
    assert_same_gradients,
    assert_same_training,
    predictions,
    read_json,
    read_lines,
    steps,
    tensors,
)
from tunebook.training.step import TrainStep

EVERYTHING = ["--no-freeze-vision-encoder", "--no-freeze-projector"]


@pytest.fixture(scope="module", params=families.FAMILIES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name, tmp_path_factory):
    return families.write_family(name, tmp_path_factory.mktemp(name))


def stock_answers(model, processor, chats, **options):
    return [families.answer(model, processor, row, chats.parent, **options) for row in read_lines(chats)]


def test_loss_gradients_and_greedy_tokens_are_the_stock_models(
    vlm, name, model, job, chats, tmp_path, monkeypatch, cpu_or_accelerator
):
    stock, processor = families.load(model)
    sums = [
        families.summed_loss(families.FAMILIES[name], stock, processor, row, chats.parent) for row in read_lines(chats)
    ]
    (expected := sum(loss for loss, _ in sums) / sum(count for _, count in sums)).backward()
    accumulate = TrainStep._accumulate

    def beside_stock(self, batch, loss_sum):
        total = accumulate(self, batch, loss_sum)
        assert len(batch.micro_batches) == 1
        assert_same_gradients(self.model, stock)
        return total

    monkeypatch.setattr(TrainStep, "_accumulate", beside_stock)
    flags = ["--load", model, "--train-iters", 1, "--eval-data-path", chats, "--eval-first"]
    printed = vlm(job, flags, EVERYTHING, cpu_or_accelerator, "--save", tmp_path)
    assert steps(tmp_path) == pytest.approx([expected.item()], abs=1e-5)
    assert predictions(tmp_path / "before-training") == stock_answers(stock, processor, chats, max_new_tokens=6)
    assert len({*predictions(tmp_path / "before-training")}) > 1
    assert ("padding samples" in printed) == (name == "gemma3") and type(stock).__name__ in printed
    assert predictions(tmp_path) == stock_answers(*families.load(tmp_path / "export"), chats)


def test_an_adapter_answers_alike_in_peft_and_merged(vlm, model, job, chats, tmp_path):
    vlm(
        job,
        "--load",
        model,
        "--lora-rank",
        2,
        "--lr",
        3e-2,
        "--recompute",
        "--eval-data-path",
        chats,
        "--save",
        tmp_path,
    )
    vlm("export", "--load", tmp_path, "--merge")
    stock, processor = families.load(model)
    untuned = stock_answers(stock, processor, chats, max_new_tokens=6)
    adapted = stock_answers(PeftModel.from_pretrained(stock, tmp_path / "export"), processor, chats, max_new_tokens=6)
    assert predictions(tmp_path) == adapted == stock_answers(*families.load(tmp_path / "merged"), chats) != untuned
    assert tensors(tmp_path / "merged").keys() == tensors(model).keys()
    assert not any("vis" in name for name in tensors(tmp_path / "export"))


def test_two_ranks_train_as_one(vlm, name, model, job, chats, tmp_path):
    """One rank gets the row without an image."""
    flags = [*job, "--load", model, "--micro-batch-size", 1, "--eval-data-path", chats]
    variants = {"full": EVERYTHING}
    if name in ("idefics3", "qwen3_vl_moe", "gemma3"):
        variants["lora"] = ["--lora-rank", 2, "--frozen-weights", "sharded"]
    vlm.on_ranks(2, *([flags, own, "--save", tmp_path / f"two {kind}"] for kind, own in variants.items()))
    for kind, own in variants.items():
        vlm(flags, own, "--save", tmp_path / kind)
        assert_same_training(tmp_path / f"two {kind}", tmp_path / kind)
        assert predictions(tmp_path / f"two {kind}") == predictions(tmp_path / kind)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.scale] * (name not in ("idefics3", "qwen3_vl")))
        for name in families.FAMILIES
    ],
    indirect=True,
)
def test_plan_traces_it(vlm, model, job, tmp_path):
    vlm("plan", "--load", model, job[:2], "--world-size", 1, "--device-memory-gib", 4, "--save", tmp_path)
    plan = read_json(tmp_path / "plan.json")
    assert plan["fits"] and plan["parameters"] == families.load(model)[0].num_parameters()
    assert plan["per_step"]["flops"] > 0


def test_glm_ocrs_preset_keeps_the_draft_layer(vlm, job, tmp_path):
    base, draft = families.write_family("glm_ocr", tmp_path / "base"), "model.language_model.layers.16.eh_proj.weight"
    save_file(load_file(base / "model.safetensors") | {draft: torch.randn(64, 128)}, base / "model.safetensors")
    vlm("--config", "glm-ocr", job, "--load", base, "--merge", "--save", tmp_path / "run")
    assert tensors(tmp_path / "run/export")[draft].equal(tensors(base)[draft])
    assert "Text Recognition:" in (tmp_path / "run/export/chat_template.jinja").read_text()


def test_experts_that_are_transposed_on_disk_get_a_way_on(vlm, job, tmp_path):
    """As in the published checkpoints of Qwen3-VL's MoE."""
    file = families.write_family("qwen3_vl_moe", tmp_path / "base") / "model.safetensors"
    save_file({name: w.mT.contiguous() if "experts" in name else w for name, w in load_file(file).items()}, file)
    assert "save the model once with transformers" in vlm.refuses(job, "--load", file.parent, "--save", tmp_path / "a")
    for part in families.load(file.parent):
        part.save_pretrained(tmp_path / "saved")
    vlm(job, "--load", tmp_path / "saved", "--save", tmp_path / "run")
    assert len(steps(tmp_path / "run")) == 2
