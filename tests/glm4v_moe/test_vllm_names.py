"""Exports against the loaders of vLLM 0.36.0: `glm4_1v.py`, `glm4_moe.py` and `glm4.py`, as read from its source."""

import json
import re

import pytest
from transformers import AutoConfig

from tests.helpers import read_json, tensors
from tests.serving.vllm_loader import assert_adapter_gives_merged, decoder_names, expand, numbers, renamed, vllm_line
from tunebook.recipes.glm4v_moe.model.tiny import write_tiny

ARCHITECTURES = {"glm4v_moe": "Glm4vMoeForConditionalGeneration", "glm4v": "Glm4vForConditionalGeneration"}
PREFIXES = {
    "lm_head.": "language_model.lm_head.",
    "model.language_model.": "language_model.model.",
    "model.visual.": "visual.",
}
# The attributes that the loaders read from transformers' config classes.
VISION_KEYS = [
    *("depth", "hidden_size", "out_hidden_size", "intermediate_size", "num_heads"),
    *("in_channels", "image_size", "patch_size", "temporal_patch_size", "spatial_merge_size"),
    "rms_norm_eps",
]
TEXT_KEYS = [
    *("vocab_size", "hidden_size", "intermediate_size", "hidden_act", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "rope_parameters", "max_position_embeddings"),
]
MOE_KEYS = [
    *("head_dim", "attention_bias", "use_qk_norm", "first_k_dense_replace", "n_routed_experts"),
    *("n_shared_experts", "num_experts_per_tok", "moe_intermediate_size", "n_group", "topk_group"),
    *("norm_topk_prob", "routed_scaling_factor"),
]
# transformers' classes have no default for these, so an export must keep them from its base's config.json.
ONLY_IN_THE_FILE = {"moe": {"use_qk_norm": False}, "dense": {"attention_bias": True}}


def expected_names(folder):
    config = AutoConfig.from_pretrained(folder)
    text, is_moe = config.text_config, config.model_type == "glm4v_moe"
    assert config.architectures == [ARCHITECTURES[config.model_type]] and "mrope_section" in text.rope_parameters
    assert not [key for key in VISION_KEYS if getattr(config.vision_config, key, None) is None]
    assert not [key for key in TEXT_KEYS + MOE_KEYS * is_moe if getattr(text, key, None) is None]

    layers = f"model.layers.{numbers(text.num_hidden_layers)}."
    decoder = expand(layers + "self_attn.{q,k,v}_proj.bias") if getattr(text, "attention_bias", False) else set()
    if is_moe:
        sparse = f"model.layers.{numbers(text.first_k_dense_replace, text.num_hidden_layers)}."
        decoder |= decoder_names(text.to_dict()) | expand(sparse + "mlp.gate.e_score_correction_bias")
    else:
        decoder |= expand(
            "{lm_head,model.embed_tokens,model.norm}.weight",
            layers + "{input,post_attention,post_self_attn,post_mlp}_layernorm.weight",
            layers + "{self_attn.{q,k,v,o},mlp.{gate_up,down}}_proj.weight",
        )
    blocks = f"visual.blocks.{numbers(config.vision_config.depth)}."
    return {f"language_model.{name}" for name in decoder} | expand(
        "visual.{patch_embed.proj,downsample,merger.post_projection_norm}.{weight,bias}",
        "visual.{embeddings.position_embedding,post_conv_layernorm,post_layernorm}.weight",
        "visual.merger.{proj,gate_proj,up_proj,down_proj}.weight",
        blocks + "{norm1,norm2,attn.qkv,attn.proj,mlp.{gate,up,down}_proj}.weight",
    )


def test_the_expected_names_are_those_of_the_published_model(real_data):
    folder = real_data / "model_meta/GLM-4.5V"
    rows = [line.split("\t")[0] for line in (folder / "tensor_shapes.tsv").read_text().splitlines()[1:]]
    names = expand(*(re.sub(r"(\d+)-(\d+)", lambda span: numbers(int(span[1]), int(span[2]) + 1), row) for row in rows))
    assert renamed(names, PREFIXES) == expected_names(folder)


@pytest.mark.parametrize("kind", ["moe", "dense"])
def test_adapters_and_whole_models(glm, job, tmp_path, kind):
    base, adapter, merged = (tmp_path / name for name in ("base", "run/export", "run/merged"))
    write_tiny(base, dense=kind == "dense")
    config = read_json(base / "config.json")
    config["text_config"] |= ONLY_IN_THE_FILE[kind]
    (base / "config.json").write_text(json.dumps(config))

    tuning = ["--lora-rank", 3, "--train-iters", 2, "--lr", 1e-2]
    glm(job, "--load", base, tuning, "--save", tmp_path / "run")
    glm("export", "--load", tmp_path / "run", "--merge")
    assert renamed(tensors(merged), PREFIXES) == expected_names(merged)
    assert read_json(merged / "config.json") == config
    assert_adapter_gives_merged(adapter, base, merged)

    words = vllm_line(adapter)
    module = words[words.index("--lora-modules") + 1]
    assert module.get("is_3d_lora_weight", False) == ("--enable-mixed-moe-lora-format" in words) == (kind == "moe")
    assert words[words.index("--max-lora-rank") + 1] == "8" and vllm_line(merged)[0] == "."


@pytest.mark.scale
@pytest.mark.parametrize(
    "flags", [["--train-part", "lm_head"], ["--lora-targets", "tower"], ["--lora-targets", "experts.down_proj"]]
)
def test_the_card_merges_what_vllm_would_refuse_or_drop(glm, job, tmp_path, flags):
    glm(job, "--lora-rank", 2, "--train-iters", 1, flags, "--save", tmp_path)
    assert vllm_line(tmp_path / "export")[0] == "../merged"
