"""Reads the folder that DeepSeek publishes with transformers' classes, running none of its code."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import DeepseekOcr2Config, DeepseekOcr2ImageProcessor, DeepseekOcr2Processor, PreTrainedTokenizerFast

from tunebook import InputError, read_json

MODEL_TYPE = "deepseek_vl_v2"
IMAGE_TOKEN, IMAGE_TOKEN_ID = "<image>", 128815
TILE_SHARE = 768 / 1024

# The published config lacks these. The class's own rope theta of 1e4 would load cleanly and compute the wrong thing.
ENCODER_ROPE_THETA = 1e6
ENCODER_HEAD_WIDTH = 64
ENCODER_LAYERS = 24
DECODER_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "bos_token_id", "eos_token_id"),
    *("moe_intermediate_size", "n_routed_experts", "n_shared_experts", "num_experts_per_tok"),
    *("n_group", "topk_group", "topk_method", "routed_scaling_factor"),
)
# Settings of DeepSeek's decoder that transformers' class computes only one way.
FIXED_SETTINGS = {"use_mla": False, "norm_topk_prob": False, "scoring_func": "softmax", "rope_scaling": None}


def translate_config(
    published: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], image_token_id: int = IMAGE_TOKEN_ID
) -> DeepseekOcr2Config:
    """Sizes that the file lacks or misstates come from the tensors' `shapes`, else from the released model."""

    def size(name: str, released: int) -> int:
        return shapes.get(f"model.{name}", (released,))[0]

    decoder = {**published.get("language_config", {}), **published}
    if odd := [key for key, value in FIXED_SETTINGS.items() if decoder.get(key, value) != value]:
        raise InputError(f"the config sets {', '.join(odd)} in a way that transformers' DeepSeek-OCR-2 cannot compute")
    vision = published["vision_config"]
    sam, width = vision["width"]["sam_vit_b"], vision["width"]["qwen2-0-5b"]["dim"]
    layer = "qwen2_model.model.model.layers"
    layers = {match[1] for name in shapes if (match := re.match(rf"model\.{layer}\.(\d+)\.", name))}
    head_width = min(ENCODER_HEAD_WIDTH, size(f"{layer}.0.self_attn.k_proj.weight", 128))
    windowed = next((n for n in range(sam["layers"]) if n not in sam["global_attn_indexes"]), None)
    dense = decoder["first_k_dense_replace"]

    return DeepseekOcr2Config(
        dtype=published.get("torch_dtype"),
        image_token_id=image_token_id,
        text_config={
            **{key: decoder[key] for key in DECODER_KEYS if key in decoder},
            "rope_parameters": {"rope_type": "default", "rope_theta": decoder.get("rope_theta", 10000.0)},
            "mlp_layer_types": ["dense" if n < dense else "sparse" for n in range(decoder["num_hidden_layers"])],
        },
        vision_config={
            "sam_config": {
                "image_size": vision["image_size"],
                "hidden_size": sam["width"],
                "num_hidden_layers": sam["layers"],
                "num_attention_heads": sam["heads"],
                "global_attn_indexes": sam["global_attn_indexes"],
                "window_size": (size(f"sam_model.blocks.{windowed}.attn.rel_pos_h", 27) + 1) // 2,
                "mlp_dim": size("sam_model.blocks.0.mlp.lin1.weight", 4 * sam["width"]),
                "output_channels": size("sam_model.neck.0.weight", 256),
                # The file says 1024 for the second.
                "downsample_channels": [sam["downsample_channels"][0], width],
            },
            "encoder_config": {
                "hidden_size": width,
                "num_hidden_layers": max(map(int, layers)) + 1 if layers else ENCODER_LAYERS,
                "num_attention_heads": width // head_width,
                "num_key_value_heads": size(f"{layer}.0.self_attn.k_proj.weight", 128) // head_width,
                "intermediate_size": size(f"{layer}.0.mlp.up_proj.weight", 4864),
                "rms_norm_eps": 1e-6,
                "rope_parameters": {"rope_type": "default", "rope_theta": ENCODER_ROPE_THETA},
            },
        },
    )


def load_tokenizer(folder: Path) -> PreTrainedTokenizerFast:
    """From tokenizer.json as it stands: the class that the folder names would rebuild it as Llama's."""
    if not (folder / "tokenizer.json").is_file():
        raise InputError(f"{folder} has no tokenizer.json; name a folder that has with --processor-path")
    settings = read_json(folder / "tokenizer_config.json")
    named = {key: settings[key] for key in ("bos_token", "eos_token", "pad_token") if settings.get(key)}
    tokens = {key: value["content"] if isinstance(value, dict) else value for key, value in named.items()}
    try:
        backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"{folder / 'tokenizer.json'} cannot be read: {error}") from None
    for number, added in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if backend.token_to_id(added["content"]) is None:
            backend.add_tokens([AddedToken(**added)])
        if backend.token_to_id(added["content"]) != int(number):
            raise InputError(f"{folder}: its two tokenizer files disagree on the id of {added['content']}")
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)


def build_processor(tokenizer: PreTrainedTokenizerFast, view_size: int) -> DeepseekOcr2Processor:
    size = {"height": view_size, "width": view_size}
    return DeepseekOcr2Processor(
        DeepseekOcr2ImageProcessor(size=size, tile_size=int(view_size * TILE_SHARE)), tokenizer
    )
