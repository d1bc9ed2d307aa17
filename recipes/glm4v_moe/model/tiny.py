"""`--load tiny`: the real architecture, small and random, saved in the published layout."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer
from transformers import (
    AutoModelForImageTextToText,
    Glm4vConfig,
    Glm4vImageProcessor,
    Glm4vMoeConfig,
    Glm4vProcessor,
    Glm4vVideoProcessor,
    PreTrainedTokenizerFast,
)

from tunebook.model import draw_tiny_weights, save_tiny
from tunebook.vlm import byte_tokenizer

from ..config import Config
from ..inputs.chat import CONTROL_TOKENS, END_OF_TEXT, STOP_TOKENS

MARKUP_TOKENS = (
    *(
        f"<{slash}{name}>"
        for name in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
        for slash in ("", "/")
    ),
    *("<|begin_of_box|>", "<|end_of_box|>", "/nothink"),
)
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
MOE = {
    "head_dim": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "rope_parameters": ROPE | {"mrope_section": [2, 3, 3]},
}
DENSE = {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}


def tiny_processor(backend: Tokenizer | None = None) -> Glm4vProcessor:
    backend = backend or byte_tokenizer(CONTROL_TOKENS, MARKUP_TOKENS)
    return Glm4vProcessor(
        # The limits count two frames to an image: at most 16 tokens for an image, and 64 for a video.
        image_processor=Glm4vImageProcessor(size={"shortest_edge": 2 * 28 * 28, "longest_edge": 2 * 112 * 112}),
        video_processor=Glm4vVideoProcessor(size={"shortest_edge": 2 * 28 * 28, "longest_edge": 8 * 112 * 112}),
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT),
        chat_template=(Path(__file__).parent / "tiny_template.jinja").read_text(encoding="utf-8"),
    )


def tiny_config(processor: Glm4vProcessor, *, dense: bool = False) -> Glm4vMoeConfig | Glm4vConfig:
    token_id = processor.tokenizer.convert_tokens_to_ids
    return (Glm4vConfig if dense else Glm4vMoeConfig)(
        text_config={
            "vocab_size": len(processor.tokenizer),
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "pad_token_id": token_id(END_OF_TEXT),
            "eos_token_id": token_id(list(STOP_TOKENS)),
            **deepcopy(DENSE if dense else MOE),
        },
        vision_config={
            "depth": 2,
            "hidden_size": 64,
            "num_heads": 4,
            "out_hidden_size": 64,
            "intermediate_size": 128,
            "image_size": 56,
        },
        **{f"{kind}_token_id": token_id(f"<|{kind}|>") for kind in ("image", "video")},
        **{f"{kind}_start_token_id": token_id(f"<|begin_of_{kind}|>") for kind in ("image", "video")},
        **{f"{kind}_end_token_id": token_id(f"<|end_of_{kind}|>") for kind in ("image", "video")},
    )


def write_tiny(folder: Path, *, dense: bool = False) -> None:
    processor = tiny_processor()
    model = AutoModelForImageTextToText.from_config(tiny_config(processor, dense=dense))
    draw_tiny_weights(model)
    save_tiny(model, folder)
    processor.save_pretrained(folder)


def tiny_writer(config: Config) -> Callable[[Path], None]:
    return partial(write_tiny, dense=config.tiny_model == "dense")
