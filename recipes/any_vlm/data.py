"""From the flags to the model's description and its samples, the `check` verb, and the demo's model and data."""

import random
from dataclasses import replace
from functools import partial
from pathlib import Path

from PIL import Image, ImageColor
from transformers import (
    AutoModelForImageTextToText,
    Idefics3Config,
    Idefics3ImageProcessor,
    Idefics3Processor,
    PreTrainedTokenizerFast,
)

from tunebook import write_json_lines
from tunebook.data import PinnedRows, with_training_defaults
from tunebook.documents import require_docling, split_doctags
from tunebook.model import draw_tiny_weights, save_tiny
from tunebook.sources import Source, resolve_source
from tunebook.vlm import (
    CONVERSATION_COLUMNS,
    Exchanges,
    PageFormat,
    StockModel,
    byte_tokenizer,
    check_exchange,
    check_pages,
    read_exchange,
    with_room_for_answers,
)

from .config import Config

TINY_TEMPLATE = (
    "{% for turn in messages %}<turn>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>{% endfor %}"
    "{{ '<turn>assistant\n' if add_generation_prompt }}"
)
# The untuned model may add markup of its own to an answer. Any more room would only be filled by loops.
FEWEST_NEW_TOKENS, ROOM = 64, 2
ROWS_LOOKED_AT = 200
COLOURS = ("red", "green", "blue", "yellow", "black", "white")


def open_model(config: Config, run_folder: Path | None = None, *, weights: bool = True) -> tuple[StockModel, Source]:
    """A model that cannot be tuned is refused before its weights are fetched."""
    source = resolve_source(config, write_tiny, run_folder, weights=False)
    (stock := StockModel(source, config)).log_parts()
    if writes_doctags(stock):
        require_docling()
    return stock, resolve_source(config, write_tiny, run_folder) if weights else source


def writes_doctags(stock: StockModel) -> bool:
    return "<doctag>" in stock.processor.tokenizer.added_tokens_encoder


def page_prompt(stock: StockModel) -> str:
    """For images that come without one."""
    if stock.skeleton.config.model_type == "glm_ocr":
        return "Text Recognition:"
    return "Convert this page to docling." if writes_doctags(stock) else "Transcribe the text in this image."


def format_of(stock: StockModel) -> PageFormat:
    """Outputs are scored as Markdown, since few references are in a model's own markup."""
    read = partial(read_exchange, page_prompt=page_prompt(stock))
    split = split_doctags if writes_doctags(stock) else lambda text: (text, [])
    return PageFormat(read=read, split_layout=split, more_columns=CONVERSATION_COLUMNS, scores_markup=False)


def open_splits(
    config: Config, stock: StockModel, source: Source, pinned: PinnedRows | None = None
) -> tuple[Exchanges, Exchanges | None, Config]:
    """The training data, the evaluation data if there is any, and the config with what they have decided."""
    for_any_page = config.max_new_tokens
    if "max_new_tokens" in config.left_to_data:  # References show what is needed.
        config = replace(config, max_new_tokens=FEWEST_NEW_TOKENS)
    form, check = format_of(stock), partial(check_exchange, model=stock, config=config)
    reader = form.reader(config, training=True)
    reader = replace(reader, check=check, purpose=f"{reader.purpose} {source.setup_digest(config)}")
    records, others, config = form.open_training(config, reader, pinned)
    dataset, held_out = Exchanges(records, stock, config, training=True), None
    config = replace(config, white_level=dataset.white_level)
    if config.reinforces and any(records[index].text is None for index in records.some(ROWS_LOOKED_AT)):
        config = replace(config, max_new_tokens=for_any_page)
    if others is not None:
        others, as_trained = with_training_defaults(others, records, config, form.reader)
        held_out = Exchanges(others, stock, as_trained, training=False)
    return dataset, held_out, with_room_for_answers(config, dataset, held_out, room=ROOM)


def run_check(config: Config) -> None:
    stock, source = open_model(config, weights=False)
    splits = partial(open_splits, stock=stock, source=source)
    check_pages(format_of(stock), config, splits, lambda rows, config: Exchanges(rows, stock, config, training=False))


def write_tiny(folder: Path) -> None:
    """`--load tiny`: a small random Idefics3, which cuts an image into up to four tiles."""
    marks = ["<turn>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    backend = byte_tokenizer(marks + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=marks[1], pad_token=marks[1])
    tiles = Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    Idefics3Processor(tiles, tokenizer, image_seq_len=4, chat_template=TINY_TEMPLATE).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = sizes | {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1}
    vision = sizes | {"image_size": 32, "patch_size": 8}
    described = Idefics3Config(text_config=text, vision_config=vision, image_token_id=2, pad_token_id=1)
    draw_tiny_weights(model := AutoModelForImageTextToText.from_config(described))
    save_tiny(model, folder)


def write_demo_data(folder: Path) -> None:
    """Patches of a colour under noise, in several shapes."""
    draw = random.Random(0)
    for split, count in {"train": 600, "test": 100}.items():
        rows = [
            {"image": f"{split}-{n}.png", "prompt": "Which colour?", "text": draw.choice(COLOURS)} for n in range(count)
        ]
        for row in rows:
            size = draw.choice([(64, 64), (64, 32), (32, 64)])
            noise = Image.frombytes("RGB", (8, 8), draw.randbytes(192)).resize(size)
            Image.blend(Image.new("RGB", size, ImageColor.getrgb(row["text"])), noise, 0.3).save(folder / row["image"])
        write_json_lines(folder / f"{split}.jsonl", rows)
