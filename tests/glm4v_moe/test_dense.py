"""GLM-4.6V-Flash's architecture in the same recipe."""

import json

import pytest
import torch

from tests.glm4v_moe import stock
from tests.glm4v_moe.test_controls import assert_peft_agrees
from tests.helpers import assert_same_training, changed_tensors, predictions, read_json, read_lines, steps, tensors
from tunebook.recipes.glm4v_moe.model.tiny import write_tiny


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    write_tiny(folder := tmp_path_factory.mktemp("dense"), dense=True)
    return folder


def test_a_step_and_its_answers_are_the_stock_models(glm, job, dense, chats, tmp_path):
    flags = [*job, "--load", dense, "--no-freeze-vision-encoder", "--no-freeze-projector", "--eval-data-path", chats]
    assert "self-check passed on text and an image: a small glm4v gives" in glm(flags, "--save", tmp_path)
    (model, processor), rows = stock.load(dense), read_lines(chats)
    results = stock.losses(model, processor, rows[:4], chats.parent)
    (loss := sum(loss * count for loss, count in results) / sum(count for _, count in results)).backward()
    assert steps(tmp_path)[0] == pytest.approx(loss.item(), abs=1e-5)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
    assert steps(tmp_path, "grad_norm")[0] == pytest.approx(norm, rel=1e-5)

    assert changed_tensors(dense, tmp_path / "export") == tensors(dense).keys()
    tuned = stock.load(tmp_path / "export")[0]
    assert predictions(tmp_path) == [stock.answer(tuned, processor, row, chats.parent, 6) for row in rows]


def test_the_preset_rehearses_on_the_dense_tiny_model(glm, chats, tmp_path):
    data = ["--data-path", chats, "--eval-data-path", chats, "--max-new-tokens", 1, "--no-eval-first"]
    glm(
        "--config",
        "flash",
        "--load",
        "tiny",
        data,
        "--max-pixels",
        112 * 112,
        "--min-pixels",
        28 * 28,
        "--thinking",
        "--save",
        tmp_path,
    )
    (base,) = (path.parent for path in tmp_path.glob("tiny*/config.json"))
    adapted = {name.split(".")[-2] for name in assert_peft_agrees(tmp_path, base, chats)}
    assert adapted == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj"}
    again = glm.refuses("--config", "flash", "--load", "tiny", data, "--tiny-model", "moe", "--save", tmp_path)
    assert '--tiny-model was "dense"' in again


@pytest.mark.scale
def test_two_ranks_share_its_rows_in_4_bits(glm, job, dense, chats, tmp_path):
    flags = [*job, "--load", dense, "--lora-rank", 2, "--quantize", "nf4", "--eval-data-path", chats]
    glm(flags, "--save", tmp_path / "one")
    glm.on_ranks(2, [flags, "--cp-size", 2, "--frozen-weights", "sharded", "--save", tmp_path / "two"])
    assert_same_training(tmp_path / "two", tmp_path / "one")
    assert predictions(tmp_path / "two") == predictions(tmp_path / "one")


def test_flags_for_experts_are_refused(glm, job, dense, tmp_path):
    flags = [*job, "--load", dense, "--save", tmp_path]
    assert "has no routers" in glm.refuses(flags, "--router-bias-rate", 1e-3)
    assert "experts matches no" in glm.refuses(flags, "--lora-rank", 2, "--lora-targets", "experts")


def write_real_config(folder):
    """The published sizes, in the published style: the tower's `model_type` is the whole model's."""
    text = {"model_type": "glm4v_text", "hidden_size": 4096, "intermediate_size": 13696, "num_hidden_layers": 40}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 2, "vocab_size": 151552, "pad_token_id": 151329}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5}
    vision = {"model_type": "glm4v", "depth": 24, "hidden_size": 1536, "intermediate_size": 13696, "num_heads": 12}
    described = {"model_type": "glm4v", "text_config": text, "vision_config": vision, "image_token_id": 151363}
    (folder / "config.json").write_text(json.dumps(described | {"dtype": "bfloat16", "tie_word_embeddings": False}))
    return folder


def test_the_real_sizes_fit_one_device(glm, tmp_path):
    flags = ["plan", "--config", "flash", "--load", write_real_config(tmp_path), "--world-size", 1, "--device", "cuda"]
    glm(flags, "--device-memory-gib", 32, "--save", tmp_path / "plan")
    plan = read_json(tmp_path / "plan/plan.json")
    assert 2 * (plan["parameters"] - plan["trainable"]) == 20_585_554_944 and plan["fits"]  # the published bytes
