"""DeepSeek-OCR-2 at full size with the `lora` preset: on receipt lines, and on an accelerator on whole receipts."""

import random
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import (
    DeepseekOcr2Config,
    DeepseekOcr2ImageProcessor,
    DeepseekOcr2Processor,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.modeling_outputs import BaseModelOutput

from language import stock_parts
from material import Row, learn_tokenizer, receipt_lines, receipts, write_rows
from real_size import PRESET, attention_flops, decoder_flops, write_random_model
from tunebook.recipes.deepseek_ocr2.data import centre_as_published
from tunebook.recipes.deepseek_ocr2.inputs.pages import PROMPTS
from tunebook.recipes.deepseek_ocr2.model.published import ENCODER_ROPE_THETA, IMAGE_TOKEN
from tunebook.recipes.deepseek_ocr2.model.tiny import NAMED_TOKENS
from workload import IN_FP32, TrainerParts, Variant, Workload, accumulating, active_weights, workers

RECIPE = "deepseek_ocr2"
LEARNED_TOKENS, PAGES = 1024, 80
PIXELS_PER_TOKEN = 64

# Where the published model differs from transformers' defaults. Those for SAM are the real ones.
DECODER = {
    "vocab_size": 129_280,
    "hidden_size": 1280,
    "intermediate_size": 6848,
    "num_hidden_layers": 12,
    "mlp_layer_types": ["dense"] + ["sparse"] * 11,
    "num_attention_heads": 10,
    "num_key_value_heads": 10,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 896,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 8192,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
ENCODER = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": ENCODER_ROPE_THETA},
}
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
SMALL_DECODER = SMALL | {
    "vocab_size": LEARNED_TOKENS,
    "num_hidden_layers": 2,
    "mlp_layer_types": ["dense", "sparse"],
    "n_routed_experts": 8,
    "moe_intermediate_size": 32,
}
SMALL_SAM = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "mlp_dim": 32,
    "global_attn_indexes": [1],
    "output_channels": 16,
    "downsample_channels": [16, 32],
}


def model_config(image_token_id: int, *, shrunken: bool) -> DeepseekOcr2Config:
    decoder, sam, encoder = (SMALL_DECODER, SMALL_SAM, SMALL | {"num_hidden_layers": 1}) if shrunken else ({}, {}, {})
    return DeepseekOcr2Config(
        image_token_id=image_token_id,
        text_config=DECODER | decoder,
        vision_config={"sam_config": dict(sam), "encoder_config": ENCODER | encoder},
    )


def write_model(folder: Path, *, shrunken: bool) -> tuple[PreTrainedModel, DeepseekOcr2Processor]:
    texts = [page["text"] for page in receipts(PAGES, folder)]
    backend = learn_tokenizer(texts, LEARNED_TOKENS, [*NAMED_TOKENS.values(), IMAGE_TOKEN])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **NAMED_TOKENS)
    processor = DeepseekOcr2Processor(DeepseekOcr2ImageProcessor(), tokenizer)
    config = model_config(processor.image_token_id, shrunken=shrunken)
    model = write_random_model(config, folder / "model", never_chosen=[tokenizer.eos_token_id])
    processor.save_pretrained(folder / "model")
    return model, processor


def prepare(folder: Path, workload: Workload) -> float:
    model, processor = write_model(folder, shrunken=workload.shrunken)
    if workload.on_accelerator:
        # Each pass has the same pages in new batches, so the warm-up has its exact share of the work.
        pages, draw = receipts(PAGES, folder), random.Random(0)
        rows = [page for _ in range(0, workload.samples, PAGES) for page in draw.sample(pages, PAGES)]
    else:
        rows = receipt_lines(workload.samples, folder)
    write_rows(folder / "data.jsonl", rows := rows[: workload.samples])
    return sum(sample_flops(model, processor, row) for row in rows)


def sample_flops(model: PreTrainedModel, processor: DeepseekOcr2Processor, row: Row) -> float:
    picture, prompt, answer = texts_of(processor, row)
    viewer = processor.image_processor
    with Image.open(picture) as image:
        tiles = viewer.get_number_of_image_patches(image.height, image.width) - 1
    sides = [viewer.size["height"], *[viewer.tile_size] * tiles]
    # The view separator takes the place of the prompt's one image token.
    seen = sum((side // PIXELS_PER_TOKEN) ** 2 for side in sides) + len(processor.tokenizer.tokenize(prompt))
    written = len(processor.tokenizer.tokenize(answer))
    return sum(view_flops(model, side) for side in sides) + decoder_flops(model, seen + written, written)


def view_flops(model: PreTrainedModel, side: int) -> float:
    """The frozen tower's forward pass, without the padding of SAM's windows."""
    sam, encoder = model.model.vision_tower.sam_encoder, model.model.vision_tower.vision_encoder
    patches, tokens = (side // sam.config.patch_size) ** 2, (side // PIXELS_PER_TOKEN) ** 2
    products = (
        patches * sum(map(active_weights, (sam.patch_embed, sam.layers, sam.neck)))
        + patches / 4 * active_weights(sam.proj.conv1)
        + tokens * (active_weights(sam.proj.conv2) + active_weights(model.model.multi_modal_projector))
        + 2 * tokens * active_weights(encoder.layers)  # It gets a query for each token.
    )
    keys = sum(layer.window_size**2 or patches for layer in sam.layers) / len(sam.layers)
    return (
        2 * products
        + attention_flops(len(sam.layers), sam.config.hidden_size, patches, keys)
        + attention_flops(len(encoder.layers), encoder.config.hidden_size, 2 * tokens, 1.25 * tokens)
    )


def texts_of(processor: Any, row: Row) -> tuple[str, str, str]:
    return row["image"], processor.tokenizer.bos_token + PROMPTS["plain"], row["text"] + processor.tokenizer.eos_token


def stock(folder: Path, variant: Variant) -> TrainerParts:
    parts = stock_parts(texts_of, folder, variant, lora_of=RECIPE)
    sam = parts["model"].get_base_model().model.vision_tower.sam_encoder
    forward, collate = sam.forward, parts["data_collator"]

    def centred(rows: list[Row]) -> Any:
        """The recipe puts an image where DeepSeek does, which may be a pixel away from where transformers does."""
        batch = collate(rows)
        for view, row in zip(batch["pixel_values"], rows, strict=True):
            with Image.open(row["image"]) as image:
                centre_as_published(view, image.size)
        return batch

    def view_by_view(pixels: torch.Tensor, **options: Any) -> BaseModelOutput:
        """SAM's position bias takes 0.75 GiB a view. This leaves the decoder its whole batch."""
        features = [forward(view, **options).last_hidden_state for view in pixels.split(1)]
        return BaseModelOutput(last_hidden_state=torch.cat(features))

    if variant.single_views:
        sam.forward = view_by_view
    if variant.compiled_blocks:
        sam.train()
        for layer in sam.layers:
            layer.compile()
        with torch.autocast("cpu", enabled=sam.dtype == torch.bfloat16):
            sam(torch.zeros(1, 3, sam.image_size, sam.image_size, dtype=sam.dtype))
    return parts | {"data_collator": centred}


WORKLOADS = {
    "ocr-real": Workload(
        recipe=RECIPE,
        samples=8,
        batch_size=8,
        epochs=1,
        prepare=prepare,
        stock=stock,
        flags=PRESET,
        # peft's merged copies of the experts take 9 GiB unless they are recomputed.
        default_on_cpu=Variant(trainer_arguments=accumulating(8, 4), trainer_config=IN_FP32, recompute=True),
        tuned_on_cpu=Variant(
            trainer_config=IN_FP32, recompute=True, lean_batches=True, single_views=True, compiled_blocks=True
        ),
        tuned_on_accelerator=Variant(trainer_arguments=workers(8), lean_batches=True),
        techniques={
            "packing": Variant(flags=("--micro-batch-size", "1")),
            "views in turns": Variant(
                disabled=("tunebook.recipes.deepseek_ocr2.model.vision_encoder.take_views_in_turns",)
            ),
            "folded position bias": Variant(disabled=("tunebook.recipes.deepseek_ocr2.model.sam.fold_position_bias",)),
        },
        real_size=True,
        second_epoch=True,
        accelerator_samples=3 * PAGES,
    )
}
