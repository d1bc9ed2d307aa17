"""`--load tiny`: the real architecture, small and random, with views of 256 pixels."""

from pathlib import Path

from transformers import (
    DeepseekOcr2Config,
    DeepseekOcr2ForConditionalGeneration,
    DeepseekOcr2ImageProcessor,
    DeepseekOcr2Processor,
    PreTrainedTokenizerFast,
)

from tunebook import seeded
from tunebook.model import draw_tiny_weights, save_tiny
from tunebook.vlm import byte_tokenizer

from .published import ENCODER_ROPE_THETA, IMAGE_TOKEN

VIEW = 256
NAMED_TOKENS = {
    "bos_token": "<｜begin▁of▁sentence｜>",
    "eos_token": "<｜end▁of▁sentence｜>",
    "pad_token": "<｜▁pad▁｜>",
}
MARKUP_TOKENS = ("<|grounding|>", "<|ref|>", "<|/ref|>", "<|det|>", "<|/det|>", "<td>", "</td>", "<tr>", "</tr>")


def tiny_processor() -> DeepseekOcr2Processor:
    backend = byte_tokenizer([*NAMED_TOKENS.values(), IMAGE_TOKEN, *MARKUP_TOKENS])
    return DeepseekOcr2Processor(
        DeepseekOcr2ImageProcessor(size={"height": VIEW, "width": VIEW}, tile_size=VIEW),
        PreTrainedTokenizerFast(tokenizer_object=backend, **NAMED_TOKENS),
        # Chosen so that the processor counts the 12 x 12 tokens that the encoder gives any small view.
        patch_size=11,
        downsample_ratio=2,
    )


def tiny_config(processor: DeepseekOcr2Processor) -> DeepseekOcr2Config:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return DeepseekOcr2Config(
        image_token_id=processor.image_token_id,
        text_config={
            **sizes,
            "vocab_size": len(processor.tokenizer),
            "max_position_embeddings": 8192,
            "mlp_layer_types": ["dense", "sparse"],
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "n_shared_experts": 1,
            "moe_intermediate_size": 32,
            "bos_token_id": processor.tokenizer.bos_token_id,
            "eos_token_id": processor.tokenizer.eos_token_id,
        },
        vision_config={
            "sam_config": {
                "image_size": VIEW,
                "hidden_size": 32,
                "num_hidden_layers": 2,
                "num_attention_heads": 1,
                "mlp_dim": 64,
                "window_size": 4,
                "global_attn_indexes": [1],
                "output_channels": 32,
                "downsample_channels": [32, 64],
            },
            "encoder_config": {
                **sizes,
                "num_key_value_heads": 2,
                "rope_parameters": {"rope_type": "default", "rope_theta": ENCODER_ROPE_THETA},
            },
        },
    )


def write_tiny(folder: Path) -> None:
    processor = tiny_processor()
    with seeded("tiny"):
        model = DeepseekOcr2ForConditionalGeneration(tiny_config(processor))
    draw_tiny_weights(model)
    save_tiny(model, folder, save_original_format=False)
    processor.save_pretrained(folder)
