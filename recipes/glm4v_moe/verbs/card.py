"""The model card's lines for loading and serving an export."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tunebook.sources import Source
from tunebook.weights import Card, save_card

from ..config import Config
from ..data import load_processor
from ..freeze import LORA_MODULES

QUESTION = "What is it?"
MERGED = "../merged"

ANSWER = """
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"{options}
).to(model.device)
output = model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(path))
text = processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
print(text.rpartition("</think>")[2].strip())
"""
CLIENT = """
import base64
from pathlib import Path
from openai import OpenAI

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")
url = "data:image/png;base64," + base64.b64encode(Path("a.png").read_bytes()).decode()
"""
REQUEST = """
reply = client.chat.completions.create(model={name!r}, messages=messages, max_tokens={max_new_tokens!r}{options})
print(reply.choices[0].message.content.rpartition("</think>")[2].strip())
"""


def write_card(folder: Path, source: Source, config: Config) -> None:
    save_card(folder, source, config, task="image-text-to-text", usage=partial(usage, config=config))


def usage(card: Card, config: Config) -> list[str]:
    chosen = {"system": _system(card)} if _system(card) is not None else {}
    chosen |= {} if card.choices("thinking") is None else {"thinking": False}
    predict = f'print(model.predict({QUESTION!r}, images="a.png")["prediction"])'
    open_ones = f" The training rows differed in {' and '.join(map(card.code, chosen))}, so choose:" * bool(chosen)
    return [
        f"The run's system prompt, thinking mode and pixel limits are in this folder.{open_ones}",
        card.python("import tunebook", "", card.loading(**chosen), predict),
        *_in_transformers(card),
        *_served(card, config),
    ]


def _system(card: Card) -> Any:
    """One to choose, if the template has none to put in."""
    choices = card.choices("system")
    return None if choices is None else [*choices, "YOUR SYSTEM PROMPT"][0]


def _merging(card: Card) -> str:
    return card.shell(["tunebook", card.recipe, "export", "--load", ".", "--merge", "--save", MERGED])


def _messages(card: Card, image: str) -> str:
    lines = [] if _system(card) is None else [f'    {{"role": "system", "content": {_system(card)!r}}},']
    lines += [f'    {{"role": "user", "content": [{image}, {{"type": "text", "text": {QUESTION!r}}}]}},']
    return "\n".join(["messages = [", *lines, "]"])


def _in_transformers(card: Card) -> list[str]:
    imports, notes = ["from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig"], []
    path, loading = ".", ['model = AutoModelForImageTextToText.from_pretrained(path, device_map="auto")']
    if card.is_plain_adapter:
        imports.insert(0, "from peft import PeftConfig, PeftModel")
        loading = [
            "base = PeftConfig.from_pretrained(path).base_model_name_or_path",
            'model = AutoModelForImageTextToText.from_pretrained(base, device_map="auto")',
            "model = PeftModel.from_pretrained(model, path)",
        ]
    elif not card.is_whole:
        path = MERGED
        notes = ["Only tunebook finds this adapter's base model or processor, so merge it first:", _merging(card)]
    if card.setting("quantize") != "none":
        notes.append(
            "The run held the base model in 4 bits. These lines and the servers do not, so answers can differ."
        )
    loading = [f'path = "{path}"', "processor = AutoProcessor.from_pretrained(path)", *loading]
    answer = ANSWER.format(options="" if card.choices("thinking") is None else ", enable_thinking=False")
    code = card.python(*imports, "", *loading, "", _messages(card, '{"type": "image", "path": "a.png"}'), answer)
    return ["### With transformers", *notes, code]


def _served(card: Card, config: Config) -> list[str]:
    whole, adapter = "." if card.is_whole else MERGED, card.vllm_adapter(LORA_MODULES)
    vllm: list[Any] = ["vllm", "serve", *(adapter or [whole, "--served-model-name", "tuned"]), "--host", "127.0.0.1"]
    # Otherwise it divides the vision encoder's heads among the devices, and 8 do not divide 12.
    vllm += ["--mm-encoder-tp-mode", "data", *(_adapter_settings(card, config) if adapter else ())]
    notes = []
    if not card.is_whole:
        who = "`transformers serve` needs" if adapter else "Both servers need"
        notes = [f"{who} the merged model:", _merging(card)]
    question = _messages(card, '{"type": "image_url", "image_url": {"url": url}}')
    mode = (
        "" if card.choices("thinking") is None else ', extra_body={"chat_template_kwargs": {"enable_thinking": False}}'
    )
    request = REQUEST.format(name=whole, max_new_tokens=card.setting("max_new_tokens"), options=mode)
    return [
        "### As a server",
        *notes,
        "Start one of these two. The vLLM line follows the source of vLLM 0.36.0, and has not been run. "
        "For several devices, add `--tensor-parallel-size` to it.",
        card.shell(["transformers", "serve", whole, "--host", "127.0.0.1"]),
        card.shell(vllm),
        'Then ask it. For vLLM, write `model="tuned"`.',
        card.python(CLIENT, question, request),
    ]


def _adapter_settings(card: Card, config: Config) -> list[Any]:
    """For an adapter, vLLM reads the base model's files unless it is told of this folder's."""
    words: list[Any] = ["--chat-template", "chat_template.jinja", "--generation-config", "."]
    if not (card.setting("min_pixels") or card.setting("max_pixels")):
        return words
    size = load_processor(replace(config, processor_path=str(card.folder)), card.source).image_processor.size
    return [*words, "--mm-processor-kwargs", {"size": {edge: size[edge] for edge in ("shortest_edge", "longest_edge")}}]
