"""Exports against the loaders of vLLM 0.36.0: `deepseek_ocr2.py` and `deepseek_v2.py`, as read from its source."""

from transformers import AutoProcessor

from tests.helpers import read_json, tensors
from tests.serving.vllm_loader import assert_adapter_gives_merged, decoder_names, expand, numbers, renamed, vllm_line

ARCHITECTURE = "DeepseekOCR2ForCausalLM"  # the only one of this model in vLLM's registry
PREFIXES = {
    "model.embed_tokens.": "language_model.model.embed_tokens.",
    "model.layers.": "language_model.model.layers.",
    "model.norm.": "language_model.model.norm.",
    "lm_head.": "language_model.lm_head.",
    "model.": "",
}


def expected_names(decoder, sam_blocks=12, encoder_layers=24):
    """vLLM fixes the vision encoders' sizes in its code, so it could not load a tiny model."""
    sam, encoder = (
        f"sam_model.blocks.{numbers(sam_blocks)}.",
        f"qwen2_model.model.model.layers.{numbers(encoder_layers)}.",
    )
    return {f"language_model.{name}" for name in decoder_names(decoder)} | expand(
        "{view_seperator,sam_model.pos_embed}",
        "{projector.layers,sam_model.{patch_embed.proj,neck.1,neck.3}}.{weight,bias}",
        "{sam_model.{neck.0,neck.2,net_2,net_3},qwen2_model.{query_768,query_1024,model.model.norm}}.weight",
        sam + "{attn.rel_pos_{h,w},{norm1,norm2,attn.qkv,attn.proj,mlp.lin1,mlp.lin2}.{weight,bias}}",
        encoder + "self_attn.{{q,k,v}_proj.{weight,bias},o_proj.weight}",
        encoder + "{input_layernorm,post_attention_layernorm,mlp.{gate,up,down}_proj}.weight",
    )


def test_the_published_folder_has_what_is_expected(real_data):
    folder = real_data / "model_meta/DeepSeek-OCR-2"
    config, index = read_json(folder / "config.json"), read_json(folder / "model.safetensors.index.json")
    decoder = config["language_config"]
    assert renamed(index["weight_map"], PREFIXES) == expected_names(decoder)
    assert (config["architectures"], config["model_type"], config["tile_tag"]) == (
        [ARCHITECTURE],
        "deepseek_vl_v2",
        "2D",
    )
    assert config["projector_config"]["projector_type"] == "linear" and config["vision_config"]["image_size"] == 1024
    # The two zeros select plain attention, in place of latent attention.
    assert decoder["architectures"] == ["DeepseekV2ForCausalLM"]
    assert decoder["qk_nope_head_dim"] == decoder["qk_rope_head_dim"] == 0


def test_only_the_published_layout_is_vllms(ocr, job, published, tmp_path):
    base = published[0]
    ocr(job, "--load", base, "--lora-rank", 3, "--train-iters", 2, "--lr", 1e-2, "--save", tmp_path)
    for form in ("same", "transformers"):
        ocr("export", "--load", tmp_path, "--merge", "--export-format", form)
    adapter, merged, converted = (tmp_path / name for name in ("export", "merged", "merged-transformers"))

    expected = expected_names(read_json(base / "config.json")["language_config"], sam_blocks=2, encoder_layers=2)
    assert renamed(tensors(merged), PREFIXES) == expected
    assert (merged / "config.json").read_bytes() == (base / "config.json").read_bytes()
    assert "Free OCR." in (merged / "chat_template.jinja").read_text()  # vLLM's own would lack the prompt
    assert_adapter_gives_merged(adapter, base, merged)
    assert {"name": "tuned", "path": ".", "is_3d_lora_weight": True} in vllm_line(adapter)
    assert vllm_line(merged)[0] == "."

    config = read_json(converted / "config.json")
    assert ARCHITECTURE not in config["architectures"] and "language_config" not in config
    assert renamed(tensors(converted), PREFIXES) & expected == {"language_model.lm_head.weight"}
    assert not vllm_line(converted)

    # `transformers serve` needs a template instead.
    processor = AutoProcessor.from_pretrained(converted)
    for text in ("Free OCR.", "<image>\nFree OCR."):
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        assert processor.apply_chat_template(messages) == f"{processor.tokenizer.bos_token}<image>\nFree OCR."
