import math
import re
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file

from tests.glm4v_moe import stock
from tests.helpers import changed_tensors, read_json, read_lines, steps, tensors
from tunebook.model.parameters import count_parameters
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.freeze import GROUPS, freeze
from tunebook.recipes.glm4v_moe.model.parts import build_model
from tunebook.sources.models import Source
from tunebook.weights.overlays import CheckpointReader

BIAS = "model.language_model.layers.1.mlp.gate.e_score_correction_bias"
IGNORED = "model.language_model.layers.46.eh_proj.weight"


@pytest.fixture(scope="module")
def lora(glm, job, chats, tmp_path_factory):
    run = tmp_path_factory.mktemp("lora")
    glm(job, "--lora-rank", 4, "--lr", 1e-2, "--no-freeze-projector", "--eval-data-path", chats, "--save", run)
    return run


def test_lora_adapts_attention_mlps_and_experts_but_not_the_router(lora):
    names = tensors(lora / "export")
    adapted = {re.sub(r".*layers\.\d+\.|\.lora_.*|\.base_layer", "", name) for name in names if "lora_" in name}
    mlp = ("gate_proj", "up_proj", "down_proj")
    expected = {f"self_attn.{letter}_proj" for letter in "qkvo"} | {"mlp.experts"}
    assert adapted == expected | {f"mlp.{name}" for name in mlp} | {f"mlp.shared_experts.{name}" for name in mlp}
    assert all(value.any() for value in names.values())
    assert all(".merger." in name or ".downsample." in name for name in names if "lora_" not in name)


def test_a_lora_checkpoint_holds_no_frozen_weights(lora):
    shapes = CheckpointReader(lora / "checkpoints/step-5").shapes()
    stored = sum(math.prod(shape) for key, shape in shapes.items() if key.startswith("model/"))
    assert stored == read_json(lora / "parameters.json")["trainable"]


def test_adapters_reload_and_merge(glm, lora, base, chats, tmp_path):
    glm("export", "--load", lora, "--merge")
    trained = read_json(lora / "eval.json")["loss"]
    assert trained < read_lines(lora / "metrics.jsonl")[0]["eval/loss"] - 0.5
    for source in (lora, lora / "export", lora / "checkpoints/step-5", lora / "merged"):
        glm("eval", "--load", source, "--eval-data-path", chats, "--save", tmp_path)
        assert read_json(tmp_path / "eval.json")["loss"] == pytest.approx(trained, abs=1e-5)

    merged, processor = stock.load(lora / "merged")
    adapted = PeftModel.from_pretrained(stock.load(base)[0], lora / "export")
    batch = stock.inputs(processor, read_lines(chats)[2], chats.parent)
    torch.testing.assert_close(adapted(**batch).logits, merged(**batch).logits, atol=1e-4, rtol=0)


def test_training_on_two_ranks_exports_the_merged_model(glm, job, base, tmp_path):
    """With files so small that some tensors get one of their own."""
    flags = [*job, "--lora-rank", 4, "--lr", 1e-2, "--no-freeze-projector", "--merge", "--max-shard-gib", 5e-5]
    meshes = {"sharded": [], "experts": ["--ep-size", 2]}
    glm.on_ranks(2, *([flags, mesh, "--save", tmp_path / name] for name, mesh in meshes.items()))
    for run in (tmp_path / name for name in meshes):
        glm("export", "--load", run / "checkpoints/step-5", "--save", run / "adapter")
        expected = PeftModel.from_pretrained(stock.load(base)[0], run / "adapter").merge_and_unload()
        torch.testing.assert_close(stock.load(run / "export")[0].state_dict(), expected.state_dict())
        assert "model.language_model.layers.1.mlp.experts.0.up_proj.weight" in changed_tensors(base, run / "export")


def test_export_adds_no_adapters_whatever_the_flags_say(glm, base, tmp_path):
    assert "does not use" in glm("export", "--load", base, "--lora-rank", 4, "--save", tmp_path)
    assert not changed_tensors(base, tmp_path)


def test_an_adapter_trains_on(glm, lora, job, base, tmp_path):
    glm(job, "--load", lora, "--save", tmp_path / "more")
    assert steps(tmp_path / "more")[0] < steps(lora)[0] - 0.5
    assert read_json(tmp_path / "more/export/adapter_config.json")["base_model_name_or_path"] == str(base)
    assert "rank 4" in glm.refuses(job, "--load", lora, "--lora-rank", 8, "--save", tmp_path / "other")


def test_export_keeps_a_bf16_checkpoint_whole(glm, job, base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    weights = {name: value if "e_score" in name else value.bfloat16() for name, value in tensors(base).items()}
    weights |= {BIAS: 7 + 0.005 * torch.arange(8), IGNORED: torch.randn(3, 5).bfloat16()}
    save_file(weights, folder / "model.safetensors")
    flags = [*job, "--load", folder, "--dtype", "bf16", "--max-shard-gib", 2e-4, "--save", tmp_path / "run"]
    assert IGNORED in glm(flags)

    export = tmp_path / "run/export"
    changed = changed_tensors(folder, export)
    assert "lm_head.weight" in changed and not changed & {BIAS, IGNORED}
    assert len(list(export.glob("*.safetensors"))) > 2
    assert {file.name for file in folder.glob("*.j*")} <= {file.name for file in export.iterdir()}
    for name in ("config.json", "tokenizer.json"):
        assert (folder / name).read_bytes() == (export / name).read_bytes()
    assert stock.load(export)[0].get_buffer(BIAS).unique().numel() == 8

    glm("export", "--load", tmp_path / "run/checkpoints/step-5", "--save", tmp_path / "again")
    assert not changed_tensors(export, tmp_path / "again")
    assert "neither empty nor" in glm.refuses("export", "--load", tmp_path / "run", "--save", folder)


def test_the_real_config_has_the_published_size_in_three_groups(real_data):
    folder = real_data / "model_meta/GLM-4.5V"
    model, _ = build_model(Config(), Source("real", folder))
    freeze(model, Config())
    counts = count_parameters(model, GROUPS)
    assert counts["total"] == 107_710_927_360 and counts["trainable"] == counts["groups"]["text_decoder"]["total"]


def test_lora_on_the_real_config_has_the_expected_size(real_data):
    config = Config(lora_rank=8)
    model, _ = build_model(config, Source("real", real_data / "model_meta/GLM-4.5V"))
    freeze(model, config)
    attention = 46 * (2 * (4096 + 12288) + 2 * (4096 + 1024))
    mlps = 3 * (4096 + 10944) + 45 * 3 * (4096 + 1408)
    experts = 45 * 128 * (4096 + 2816 + 1408 + 4096)
    assert count_parameters(model, GROUPS)["trainable"] == 8 * (attention + mlps + experts)
