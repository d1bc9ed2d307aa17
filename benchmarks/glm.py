"""A narrow GLM-4.5V on conversations about receipts."""

import math
import random
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from tokenizers import AddedToken
from transformers import Glm4vMoeForConditionalGeneration

from language import stock_parts
from material import Row, learn_tokenizer, receipts, write_rows
from tunebook.core.model.tiny import draw_tiny_weights
from tunebook.recipes.glm4v_moe.chat import CONTROL_TOKENS, USER
from tunebook.recipes.glm4v_moe.tiny import MARKUP_TOKENS, tiny_config, tiny_processor
from workload import Variant, Workload, accumulating, active_weights, workers

SMALL_VOCABULARY, REAL_VOCABULARY = 1024, 151_552
SHORTEST, LONGEST = 100, 1000
ANSWER_SHARE, PICTURE_SHARE = 0.4, 0.3
TOKENS_AROUND_PROMPT, TOKENS_AROUND_ANSWER = 8, 5
TOKEN_SIDE, PATCHES_PER_TOKEN = 28, 4
DECODER = {
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 6,
    "head_dim": 64,
    "n_routed_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 96,
}
TOWER = {"depth": 4, "hidden_size": 128, "out_hidden_size": 256, "intermediate_size": 688, "image_size": 336}


def prepare(vocabulary: int, folder: Path, workload: Workload) -> float:
    pages = receipts(workload.samples, folder)
    backend = learn_tokenizer((page["text"] for page in pages), SMALL_VOCABULARY - len(MARKUP_TOKENS), CONTROL_TOKENS)
    backend.add_tokens([AddedToken(token, normalized=False) for token in MARKUP_TOKENS])
    processor = tiny_processor(backend)
    processor.image_processor.size["longest_edge"] = 2 * LONGEST * TOKEN_SIDE**2
    config = tiny_config(processor)
    config.text_config.update(DECODER | {"vocab_size": vocabulary})
    config.text_config.rope_parameters["mrope_section"] = [4, 6, 6]
    config.vision_config.update(TOWER)
    model = Glm4vMoeForConditionalGeneration(config)
    draw_tiny_weights(model)
    model.save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")

    def stretch(page: Row, tokens: float) -> str:
        return backend.decode(backend.encode(" ".join([page["text"]] * 20)).ids[: round(tokens)]).strip()

    lengths = [SHORTEST * (LONGEST / SHORTEST) ** ((n + 0.5) / len(pages)) for n in range(len(pages))]
    random.Random(0).shuffle(lengths)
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

    trained = active_weights(model.model.language_model.layers) + ANSWER_SHARE * active_weights(model.lm_head)
    frozen = PICTURE_SHARE * PATCHES_PER_TOKEN * active_weights(model.model.visual.blocks)
    return (6 * trained + 2 * frozen) * sum(lengths) * workload.epochs


def texts_of(processor: Any, row: Row) -> tuple[str, str, str]:
    question, answer = (message["content"] for message in row["messages"])
    parts = [{"type": "image"}, {"type": "text", "text": question.removeprefix("<image>")}]
    prompt = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    return row["images"][0], prompt, answer + USER


def workload(vocabulary: int, samples: int, techniques: dict[str, Variant]) -> Workload:
    return Workload(
        recipe="glm4v_moe",
        samples=samples,
        batch_size=8,
        epochs=1,
        prepare=partial(prepare, vocabulary),
        stock=lambda folder, _: stock_parts(folder, texts_of),
        flags=("--micro-batch-size", "8"),
        tuned_on_cpu=accumulating(8, 1) | workers(1),
        tuned_on_accelerator=workers(4),
        techniques=techniques,
    )


LOADING = "tunebook.core.vlm.loading"
WORKLOADS = {
    "glm-small-head": workload(
        SMALL_VOCABULARY,
        64,
        {
            "packing": Variant(flags=("--micro-batch-size", "1")),
            "Conv3d as a product": Variant(disabled=(f"{LOADING}.patch_conv3d",)),
            "loader workers": Variant(flags=("--num-workers", "0")),
        },
    ),
    "glm-real-vocab": workload(
        REAL_VOCABULARY, 16, {"loss in chunks": Variant(disabled=(f"{LOADING}.enable_chunked_loss",))}
    ),
}
