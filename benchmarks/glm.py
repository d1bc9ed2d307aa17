"""GLM-4.5V on conversations about receipts: two layers at the real width, and a narrow model."""

import math
import random
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from tokenizers import AddedToken
from transformers import Glm4vMoeConfig, Glm4vMoeForConditionalGeneration, Glm4vProcessor

from language import stock_parts
from material import Row, learn_tokenizer, receipts, write_rows
from real_size import PRESET, attention_flops, decoder_flops, write_random_model
from tunebook.model.tiny import draw_tiny_weights
from tunebook.recipes.glm4v_moe.inputs.chat import CONTROL_TOKENS, USER
from tunebook.recipes.glm4v_moe.model.tiny import MARKUP_TOKENS, tiny_config, tiny_processor
from workload import IN_FP32, Variant, Workload, accumulating, active_weights, workers

RECIPE = "glm4v_moe"
SMALL_VOCABULARY = 1024
SHORTEST, LONGEST, REAL_WIDTH_LENGTH = 100, 1000, 400
ANSWER_SHARE, PICTURE_SHARE = 0.4, 0.3
TOKENS_AROUND_PROMPT, TOKENS_AROUND_ANSWER = 8, 5
TOKEN_SIDE, PATCHES_PER_TOKEN = 28, 4
DECODER = {
    "vocab_size": SMALL_VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 6,
    "head_dim": 64,
    "n_routed_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 96,
}
TOWER = {"depth": 4, "hidden_size": 128, "out_hidden_size": 256, "intermediate_size": 688, "image_size": 336}
REAL_DECODER = {
    "num_hidden_layers": 2,
    # Cut like the layers, from 151,552. The whole head would outweigh the two of them, and it is 5% of the real work.
    "vocab_size": 6656,
    # Of 128. peft holds the experts, their merged copy and its gradient, which for 128 take 22 GiB.
    "n_routed_experts": 64,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
}
WHOLE_DECODER = {"num_hidden_layers": 46, "n_routed_experts": 128}
FLASH_DECODER = {"num_hidden_layers": 40, "hidden_size": 4096, "intermediate_size": 13696, "num_attention_heads": 32}
REAL_TOWER = {
    "depth": 2,
    "hidden_size": 1536,
    "num_heads": 12,
    "out_hidden_size": 4096,
    "intermediate_size": 10944,
    "image_size": 336,
}


def learn_processor(pages: list[Row]) -> Glm4vProcessor:
    backend = learn_tokenizer((page["text"] for page in pages), SMALL_VOCABULARY - len(MARKUP_TOKENS), CONTROL_TOKENS)
    backend.add_tokens([AddedToken(token, normalized=False) for token in MARKUP_TOKENS])
    processor = tiny_processor(backend)
    processor.image_processor.size["longest_edge"] = 2 * LONGEST * TOKEN_SIDE**2
    return processor


def model_config(processor: Glm4vProcessor, *, real_width: bool) -> Glm4vMoeConfig:
    config = tiny_config(processor)
    config.text_config.update(REAL_DECODER if real_width else DECODER)
    config.text_config.rope_parameters["mrope_section"] = [8, 12, 12] if real_width else [4, 6, 6]
    config.vision_config.update(REAL_TOWER if real_width else TOWER)
    return config


def whole_config(processor: Glm4vProcessor, *, dense: bool, shrunken: bool) -> Any:
    """GLM-4.5V or GLM-4.6V-Flash at its real size, with the processor's token ids."""
    config = tiny_config(processor, dense=dense)
    if not shrunken:
        config.text_config.update((FLASH_DECODER if dense else REAL_DECODER | WHOLE_DECODER) | {"vocab_size": 151_552})
        config.text_config.rope_parameters["mrope_section"] = [8, 12, 12]
        config.vision_config.update(
            REAL_TOWER | {"depth": 24, "intermediate_size": config.text_config.intermediate_size}
        )
    return config


def write_conversations(folder: Path, processor: Glm4vProcessor, pages: list[Row], lengths: list[float]) -> list[Row]:
    """One about each page, of about that many tokens."""
    backend = processor.tokenizer.backend_tokenizer

    def stretch(page: Row, tokens: float) -> str:
        return backend.decode(backend.encode(" ".join([page["text"]] * 20)).ids[: round(tokens)]).strip()

    rows = []
    for number, (page, length) in enumerate(zip(pages, lengths, strict=True)):
        image, picture = Image.open(page["image"]).convert("RGB"), folder / f"{number}.jpg"
        columns = max(1, round(math.sqrt(PICTURE_SHARE * length * image.width / image.height)))
        lines = round(PICTURE_SHARE * length / columns)
        image.resize((columns * TOKEN_SIDE, lines * TOKEN_SIDE)).save(picture)
        question = stretch(page, (1 - ANSWER_SHARE) * length - columns * lines - TOKENS_AROUND_PROMPT)
        # ms-swift would leave an empty thought out of its loss.
        answer = "<think>A</think>\n" + stretch(page, ANSWER_SHARE * length - TOKENS_AROUND_ANSWER)
        messages = [{"role": "user", "content": f"<image>{question}"}, {"role": "assistant", "content": answer}]
        rows.append({"messages": messages, "images": [str(picture)]})
    write_rows(folder / "data.jsonl", rows)
    return rows


def prepare_narrow(folder: Path, workload: Workload) -> float:
    pages = receipts(workload.samples, folder)
    processor = learn_processor(pages)
    model = Glm4vMoeForConditionalGeneration(model_config(processor, real_width=False))
    draw_tiny_weights(model)
    model.save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    lengths = [SHORTEST * (LONGEST / SHORTEST) ** ((n + 0.5) / len(pages)) for n in range(len(pages))]
    random.Random(0).shuffle(lengths)
    write_conversations(folder, processor, pages, lengths)

    trained = active_weights(model.model.language_model.layers) + ANSWER_SHARE * active_weights(model.lm_head)
    frozen = PICTURE_SHARE * PATCHES_PER_TOKEN * active_weights(model.model.visual.blocks)
    return (6 * trained + 2 * frozen) * sum(lengths) * workload.epochs


def prepare_real_width(folder: Path, workload: Workload) -> float:
    pages = receipts(workload.samples, folder)
    processor = learn_processor(pages)
    model = write_random_model(model_config(processor, real_width=not workload.shrunken), folder / "model")
    processor.save_pretrained(folder / "model")

    tower, flops = model.model.visual, 0.0
    for row in write_conversations(folder, processor, pages, [REAL_WIDTH_LENGTH] * len(pages)):
        picture, prompt, answer = texts_of(processor, row)
        inputs = processor(text=[prompt + answer], images=[Image.open(picture)])
        patches = len(inputs["pixel_values"])
        flops += 2 * patches * (active_weights(tower.patch_embed) + active_weights(tower.blocks))
        flops += 2 * patches / PATCHES_PER_TOKEN * (active_weights(tower.downsample) + active_weights(tower.merger))
        flops += attention_flops(len(tower.blocks), tower.config.hidden_size, patches, patches)
        flops += decoder_flops(model, len(inputs["input_ids"][0]), len(processor.tokenizer.tokenize(answer)))
    return flops


def texts_of(processor: Any, row: Row) -> tuple[str, str, str]:
    question, answer = (message["content"] for message in row["messages"])
    parts = [{"type": "image"}, {"type": "text", "text": question.removeprefix("<image>")}]
    prompt = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    return row["images"][0], prompt, answer + USER


UNPACKED = Variant(flags=("--micro-batch-size", "1"))
WORKLOADS = {
    "glm-real-width": Workload(
        recipe=RECIPE,
        samples=8,
        batch_size=8,
        epochs=1,
        prepare=prepare_real_width,
        stock=partial(stock_parts, texts_of, lora_of=RECIPE),
        flags=PRESET,
        default_on_cpu=Variant(trainer_config=IN_FP32),
        tuned_on_cpu=Variant(trainer_config=IN_FP32, lean_batches=True),
        tuned_on_accelerator=Variant(trainer_arguments=workers(4), lean_batches=True),
        techniques={"packing": UNPACKED},
        real_size=True,
        accelerator_samples=240,
    ),
    "glm-small-head": Workload(
        recipe=RECIPE,
        samples=64,
        batch_size=8,
        epochs=1,
        prepare=prepare_narrow,
        stock=partial(stock_parts, texts_of),
        flags=("--micro-batch-size", "8"),
        tuned_on_cpu=Variant(trainer_arguments=accumulating(8, 1) | workers(1)),
        tuned_on_accelerator=Variant(trainer_arguments=workers(4)),
        techniques={
            "packing": UNPACKED,
            "Conv3d as a product": Variant(disabled=("tunebook.vlm.building.meta_model.patch_conv3d",)),
            "loader workers": Variant(flags=("--num-workers", "0")),
        },
    ),
}
