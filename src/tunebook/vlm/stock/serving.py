"""What an export carries, so that transformers and servers answer as `predict` does, and its card's lines for that."""

from pathlib import Path

from tunebook.settings.pages import StockConfig
from tunebook.vlm.generation.serving import (
    default_system,
    keep_markup,
    template_text,
    with_defaults,
    write_chat_template,
    write_greedy_decoding,
)
from tunebook.vlm.stock.model import StockModel
from tunebook.vlm.stock.rows import MARKER
from tunebook.weights.card import Card

MERGED = "../merged"
DEFAULT_PROMPT = """
{%- set asked = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set parts = message.content if message.role == "user" and message.content is not string else [] -%}
    {%- if parts and not parts | selectattr("type", "eq", "text") | map(attribute="text") | join | trim -%}
        WITHOUT_PROMPT
    {%- endif -%}
    {%- set asked.messages = asked.messages + [message] -%}
{%- endfor -%}
{%- set messages = asked.messages -%}
"""
WITH_TRANSFORMERS = """
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained({path!r})
model = AutoModelForImageTextToText.from_pretrained({path!r}, device_map="auto")
messages = [{system}{{"role": "user", "content": [{{"type": "image", "path": "a.png"}}{prompt}]}}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
).to(model.device, model.dtype)
output = model.generate(**inputs)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())
"""
CLIENT = """
import base64
from pathlib import Path
from openai import OpenAI

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")
url = "data:image/png;base64," + base64.b64encode(Path("a.png").read_bytes()).decode()
messages = [{system}{{"role": "user", "content": [{{"type": "image_url", "image_url": {{"url": url}}}}{prompt}]}}]
reply = client.chat.completions.create(model={path!r}, messages=messages, max_tokens={max_new_tokens!r})
print(reply.choices[0].message.content.strip())
"""


def write_stock_settings(folder: Path, model: StockModel, config: StockConfig, page_prompt: str) -> None:
    """`folder` has the processor's files. `page_prompt` is what the recipe asks unless --prompt says otherwise."""
    undecided, tokenizer = dict(config.undecided), model.processor.tokenizer
    prompt = f'{{"type": "text", "text": {template_text((config.prompt or page_prompt).replace(MARKER, ""))}}}'
    images = 'parts | rejectattr("type", "eq", "text") | list'
    asking = f'{{%- set message = {{"role": "user", "content": {images} + [{prompt}]}} -%}}'
    if "prompt" in undecided:
        asking = '{{- raise_exception("This model was tuned with several prompts. Give one.") -}}'
    lines = [DEFAULT_PROMPT.strip().replace("WITHOUT_PROMPT", asking)]
    lines += default_system(config.system, is_undecided="system" in undecided)
    write_chat_template(folder, with_defaults(lines, model.processor.chat_template))
    limits = {"max_new_tokens": config.max_new_tokens, "no_repeat_ngram_size": config.no_repeat_ngram_size or None}
    write_greedy_decoding(folder, tokenizer, model.template.stop_tokens, **limits)
    keep_markup(folder, {*model.template.control_tokens, tokenizer.unk_token})


def stock_usage(card: Card) -> list[str]:
    """For `save_card`."""
    chosen = {
        name: [*choices, f"YOUR {name.upper()}"][0]
        for name in ("prompt", "system")
        if (choices := card.choices(name)) is not None
    }
    values = {
        "path": "." if card.is_whole else MERGED,
        "prompt": f', {{"type": "text", "text": {chosen["prompt"]!r}}}' if "prompt" in chosen else "",
        "system": f'{{"role": "system", "content": {chosen["system"]!r}}}, ' if "system" in chosen else "",
        "max_new_tokens": card.setting("max_new_tokens"),
    }
    merging = card.shell(["tunebook", card.recipe, "export", "--load", ".", "--merge", "--save", MERGED])
    return [
        "The run's prompt and limits are in this folder."
        + f" The training rows differed in {' and '.join(map(card.code, chosen))}, so choose:" * bool(chosen),
        card.python("import tunebook", "", card.loading(**chosen), 'print(model.predict("a.png")["prediction"])'),
        "### With transformers",
        *["This and the server need the merged model:", merging] * (not card.is_whole),
        *["The run held the base model in 4 bits. These lines do not, so answers can differ."]
        * (card.setting("quantize") != "none"),
        card.python(WITH_TRANSFORMERS.format(**values)),
        "### As a server",
        card.shell(["transformers", "serve", values["path"], "--host", "127.0.0.1"]),
        "Then ask it:",
        card.python(CLIENT.format(**values)),
    ]
