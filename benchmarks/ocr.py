"""A narrow DeepSeek-OCR-2 on receipt pages, at the real view sizes."""

from pathlib import Path
from typing import Any

from PIL import Image
from transformers import (
    DeepseekOcr2ForConditionalGeneration,
    DeepseekOcr2ImageProcessor,
    DeepseekOcr2Processor,
    PreTrainedTokenizerFast,
)

from language import stock_parts
from material import Row, learn_tokenizer, receipts, write_rows
from tunebook.core.model.tiny import draw_tiny_weights
from tunebook.recipes.deepseek_ocr2.pages import PROMPTS
from tunebook.recipes.deepseek_ocr2.published import IMAGE_TOKEN
from tunebook.recipes.deepseek_ocr2.tiny import NAMED_TOKENS, tiny_config
from workload import Variant, Workload, accumulating, active_weights, workers

DECODER = {
    "vocab_size": 129_280,
    "hidden_size": 256,
    "intermediate_size": 1376,
    "num_hidden_layers": 4,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "head_dim": 64,
    "n_routed_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 96,
}
SAM = {
    "image_size": 1024,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "mlp_dim": 512,
    "window_size": 14,
    "global_attn_indexes": [2],
    "output_channels": 64,
    "downsample_channels": [96, 128],
}
ENCODER = {"hidden_size": 128, "intermediate_size": 688, "num_hidden_layers": 4, "head_dim": 32}
LEARNED_TOKENS = 1024
PATCHES_PER_TOKEN = 16


def prepare(folder: Path, workload: Workload) -> float:
    pages = receipts(workload.samples, folder)
    write_rows(folder / "data.jsonl", pages)
    texts = [page["text"] for page in receipts(80, folder)]
    backend = learn_tokenizer(texts, LEARNED_TOKENS, [*NAMED_TOKENS.values(), IMAGE_TOKEN])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **NAMED_TOKENS)
    processor = DeepseekOcr2Processor(DeepseekOcr2ImageProcessor(), tokenizer)
    config = tiny_config(processor)
    config.text_config.update(DECODER)
    config.vision_config.sam_config.update(SAM)
    config.vision_config.encoder_config.update(ENCODER | {"layer_types": ["full_attention"] * 4})
    model = DeepseekOcr2ForConditionalGeneration(config)
    draw_tiny_weights(model)
    model.save_pretrained(folder / "model", save_original_format=False)
    processor.save_pretrained(folder / "model")

    seen = sum(len(processor(Image.open(page["image"]), IMAGE_TOKEN)["input_ids"][0]) for page in pages)
    written = sum(len(tokenizer.tokenize(page["text"])) for page in pages)
    tower, decoder = model.model.vision_tower, model.model.language_model
    frozen = PATCHES_PER_TOKEN * active_weights(tower.sam_encoder.layers) + 2 * active_weights(tower.vision_encoder)
    trained = (seen + written) * active_weights(decoder.layers) + written * active_weights(model.lm_head)
    return 6 * trained * workload.epochs + 2 * frozen * seen


def texts_of(processor: Any, row: Row) -> tuple[str, str, str]:
    return row["image"], processor.tokenizer.bos_token + PROMPTS["plain"], row["text"] + processor.tokenizer.eos_token


WORKLOADS = {
    "ocr": Workload(
        recipe="deepseek_ocr2",
        samples=8,
        batch_size=4,
        epochs=3,
        prepare=prepare,
        stock=lambda folder, _: stock_parts(folder, texts_of),
        flags=("--micro-batch-size", "4", "--freeze-tokenizer", "--freeze-vis-encoder", "--cache-vision"),
        tuned_on_cpu=accumulating(4, 1) | workers(1),
        tuned_on_accelerator=workers(8),
        techniques={
            "cached tower": Variant(flags=("--no-cache-vision",)),
            "folded position bias": Variant(disabled=("tunebook.recipes.deepseek_ocr2.sam.fold_position_bias",)),
        },
    )
}
