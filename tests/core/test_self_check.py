"""Ports of the engine to other models train as the stock model does, or are refused."""

import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.helpers import assert_same_gradients
from tunebook import InputError, LanguageConfig
from tunebook.model import draw_tiny_weights
from tunebook.recipes.deepseek_ocr2.model import parts as ocr
from tunebook.recipes.deepseek_ocr2.model import sam
from tunebook.recipes.glm4v_moe.model import parts as glm
from tunebook.sources import find_source
from tunebook.vlm import Parts, TextSample, next_token_loss, prepare, token_log_probabilities
from tunebook.vlm.building.self_check import FastPaths, choose_fast_paths
from tunebook.vlm.loading import patch_model

SIZES = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 3, "vocab_size": 300}
SIZES |= {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 16}
TEXT_MODEL = Parts(
    units=lambda model: model.model.layers,
    freeze=lambda *_: None,
    lora_modules="",
    example_picture=None,
    build=AutoModelForCausalLM.from_config,
)
# Each with its settings, and what the log must say.
PORTS = {
    "llama": ({}, None),
    "qwen3_moe": ({"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 16}, None),
    "granite": ({"logits_scaling": 7.0}, "is computing whole logits"),
    "mistral": ({"sliding_window": 8}, "is padding samples instead"),
    "gemma2": ({"sliding_window": 8}, "is padding samples and computing whole logits"),
}
NO_KERNEL = "gemma2", "sdpa"  # transformers refuses it


@pytest.fixture
def samples():
    rows = torch.arange(3, 300).split([30, 11, 21, 235])[:3]
    return [
        TextSample(
            index=index,
            tokens=len(ids),
            count=len(ids) - 5,
            input_ids=ids,
            supervised=torch.arange(len(ids)) >= 5,
            positions=torch.arange(len(ids))[None],
            prompt_length=5,
        )
        for index, ids in enumerate(rows)
    ]


def stock_model(name, folder):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SIZES, **PORTS[name][0]))
    draw_tiny_weights(model)
    model.save_pretrained(folder)
    return model


def stock_loss(model, samples):
    """Per token, and through the model's own loss."""
    rows = [(sample.input_ids[None], sample.supervised, sample.count) for sample in samples]
    total = sum(model(ids, labels=ids.masked_fill(~kept, -100)).loss * count for ids, kept, count in rows)
    return total / sum(count for *_, count in rows)


@pytest.mark.parametrize(
    ("name", "attention"), [(name, kind) for name in PORTS for kind in ("eager", "sdpa") if (name, kind) != NO_KERNEL]
)
def test_a_port_gets_the_stock_loss_and_gradients(name, attention, samples, tmp_path, capsys):
    stock = stock_model(name, tmp_path)
    stock.set_attn_implementation(attention)
    expected = stock_loss(stock, samples)
    expected.backward()

    config = LanguageConfig(device="cpu", attn_impl=attention)
    loaded = prepare(
        AutoConfig.from_pretrained(tmp_path), TEXT_MODEL, config, find_source(str(tmp_path)), training=True
    )
    printed, said = capsys.readouterr().out, PORTS[name][1]
    assert (said in printed and "% off" in printed) if said else "warning" not in printed
    count = sum(sample.count for sample in samples)
    one_pass = next_token_loss(loaded.model, samples, loaded.dtype) / count
    for loss in (one_pass, -token_log_probabilities(loaded, samples).mean()):
        loaded.model.zero_grad()
        loss.backward()
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
        assert_same_gradients(loaded.model, stock)


def check(model_config, parts, attention="sdpa"):
    return choose_fast_paths(model_config, parts, attention, partial(patch_model, parts))


def test_a_model_with_flash_attention_but_no_sdpa_can_be_checked():
    assert check(AutoConfig.for_model("gemma2"), TEXT_MODEL, "flash_attn") == FastPaths(False, False)


def test_a_wrong_patch_is_refused_before_any_weights_are_read(tmp_path):
    def halve_a_gradient(model):
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: (output + output.detach()) / 2)

    parts, config = replace(TEXT_MODEL, patches=[halve_a_gradient]), AutoConfig.for_model("llama")
    with pytest.raises(InputError, match=r"LlamaForCausalLM does.*the gradient of model\.\S+ is \d\d\.\d% off"):
        prepare(config, parts, LanguageConfig(device="cpu"), find_source(str(tmp_path)), training=True)


def test_a_model_that_takes_pictures_in_another_way_is_refused():
    """Qwen3-VL also adds its tower's inner features to the decoder's layers, which this tower forgets."""

    def last_features(base, media):
        return torch.cat(base.get_image_features(**media, return_dict=True).pooler_output)

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
    config = AutoConfig.for_model("qwen3_vl", text_config={"rope_parameters": rope})
    with pytest.raises(InputError, match="does not compute what transformers' Qwen3VL"):
        check(config, replace(glm.PARTS, tower=last_features, patches=()))


def test_a_config_that_cannot_be_shrunk_is_refused():
    with pytest.raises(InputError, match=r"cannot run a small llama .*6,7\d\d,\d\d\d,\d\d\d parameters.*`shrink`"):
        check(AutoConfig.for_model("llama"), replace(TEXT_MODEL, shrink=lambda config: config))


@pytest.fixture
def real_configs(real_data):
    folder = real_data / "model_meta"
    return {
        glm: glm.load_config(find_source(str(folder / "GLM-4.5V"))),
        ocr: ocr.load_config(folder / "DeepSeek-OCR-2"),
    }


def test_the_real_configs_keep_every_fast_path(real_configs):
    for recipe, config in real_configs.items():
        before, started = config.to_dict(), time.thread_time()
        assert check(config, recipe.PARTS) == FastPaths() and config.to_dict() == before
        assert time.thread_time() - started < 3


def test_a_fault_in_a_tower_shows(real_configs, monkeypatch):
    by_distance = sam._by_distance
    monkeypatch.setattr(sam, "_by_distance", lambda table, side: by_distance(table, side).transpose(0, 1))
    with pytest.raises(InputError, match="sam_encoder"):
        check(real_configs[ocr], ocr.PARTS)
