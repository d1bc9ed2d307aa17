"""The model card's lines for loading and serving an export, with the prompt of its run."""

from pathlib import Path

from tunebook.sources import Source
from tunebook.weights import Card, save_card

from ..config import Config
from ..freeze import LORA_MODULES
from ..inputs.pages import full_prompt
from ..model.published import IMAGE_TOKEN
from ..model.source import is_published

MERGED, CONVERTED = "../merged", "../merged-transformers"
# An adapter's keys have the published names, in which the decoder's layers are `model.layers`.
DECODER_MODULES = LORA_MODULES.replace(".*language_model.*", r"base_model\.model\.model\.layers\.\d+")

READ = """
text = processor.tokenizer.bos_token + prompt
inputs = processor(images=images, text=text, add_special_tokens=False, return_tensors="pt")
inputs = inputs.to(model.device, model.dtype)
output = model.generate(**inputs, {options}, do_sample=False)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :]).removesuffix(processor.tokenizer.eos_token))
"""
CLIENT = """
import base64
from pathlib import Path
from openai import OpenAI

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")
url = "data:image/png;base64," + base64.b64encode(Path("page.png").read_bytes()).decode()
content = [{{"type": "image_url", "image_url": {{"url": url}}}}]{repeat}
{prompt}messages = [{{"role": "user", "content": content}}]
reply = client.chat.completions.create(model={name!r}, messages=messages, max_tokens={max_new_tokens!r})
print(reply.choices[0].message.content)
"""


def write_card(folder: Path, source: Source, config: Config) -> None:
    save_card(folder, source, config, task="image-text-to-text", usage=usage)


def usage(card: Card) -> list[str]:
    choices = card.choices("prompt")
    given = card.setting("prompt") if choices is None else [*choices, "YOUR PROMPT"][0]
    prompt = full_prompt(given, max(1, given.count(IMAGE_TOKEN)))
    loading = card.loading() if choices is None else card.loading(prompt=given)
    is_native = not is_published(card.folder if card.is_whole else card.source.folder)
    return [
        "The run's prompt and limits are in this folder, and apply by themselves:"
        if choices is None
        else "The training rows had several prompts, so choose one:",
        card.python("import tunebook", "", loading, 'print(model.predict("scan.pdf")["prediction"])'),
        *_in_transformers(card, prompt, is_native),
        *_served(card, prompt, is_native),
    ]


def _exporting(card: Card, folder: str) -> str:
    flags = [*["--merge"] * (not card.is_whole), *["--export-format", "transformers"] * (folder == CONVERTED)]
    return card.shell(["tunebook", card.recipe, "export", "--load", ".", *flags, "--save", folder])


def _in_transformers(card: Card, prompt: str, is_native: bool) -> list[str]:
    imports = ["from PIL import Image, ImageOps", "from transformers import AutoModelForImageTextToText, AutoProcessor"]
    loading = [
        "processor = AutoProcessor.from_pretrained(path)",
        'model = AutoModelForImageTextToText.from_pretrained(path, device_map="auto")',
    ]
    notes = []
    if is_native and card.is_whole:
        path = '"."'
    elif is_native and card.is_plain_adapter:
        path = 'PeftConfig.from_pretrained(".").base_model_name_or_path'
        imports.insert(0, "from peft import PeftConfig, PeftModel")
        loading.append('model = PeftModel.from_pretrained(model, ".")')
    else:
        path = repr(CONVERTED)
        notes = ["First write the whole model in transformers' layout:", _exporting(card, CONVERTED)]
    if card.setting("quantize") != "none":
        notes.append(
            "The run held the base model in 4 bits. These lines and the servers do not, so answers can differ."
        )
    options = ", ".join(
        f"{name}={card.setting(name)!r}" for name in ("max_new_tokens", "no_repeat_ngram_size") if card.setting(name)
    )
    page = f'images = [ImageOps.exif_transpose(Image.open("page.png")).convert("RGB")]{_for_each_image(prompt)}'
    lines = [*imports, "", f"path = {path}", *loading, "", page, f"prompt = {prompt!r}", READ.format(options=options)]
    return ["### With transformers", *notes, card.python(*lines)]


def _for_each_image(prompt: str) -> str:
    return f" * {count}" if (count := prompt.count(IMAGE_TOKEN)) > 1 else ""


def _served(card: Card, prompt: str, is_native: bool) -> list[str]:
    native = "." if is_native and card.is_whole else CONVERTED
    notes = ["`transformers serve` needs the whole model in transformers' layout:", _exporting(card, CONVERTED)]
    asking = "" if card.choices("prompt") is None else f'content.append({{"type": "text", "text": {prompt!r}}})\n'
    client = CLIENT.format(
        repeat=_for_each_image(prompt), prompt=asking, name=native, max_new_tokens=card.setting("max_new_tokens")
    )
    return [
        "### As a server",
        *(notes if native == CONVERTED else []),
        card.shell(["transformers", "serve", native, "--host", "127.0.0.1"]),
        "Then ask it:",
        card.python(client),
        *_in_vllm(card, is_native),
    ]


def _in_vllm(card: Card, is_native: bool) -> list[str]:
    if is_native:
        return [
            "vLLM 0.36.0 has a loader only for the layout that DeepSeek publishes, and this is transformers' layout."
        ]
    adapter = card.vllm_adapter(DECODER_MODULES)
    own_files = ["--tokenizer", ".", "--generation-config", "."]  # Otherwise it reads the base model's.
    model = [*adapter, *own_files] if adapter else ["." if card.is_whole else MERGED, "--served-model-name", "tuned"]
    return [
        *([] if adapter or card.is_whole else ["vLLM needs the merged model:", _exporting(card, MERGED)]),
        'The vLLM line follows the source of vLLM 0.36.0, and has not been run. In the request, write `model="tuned"`.'
        + " It does not apply the run's `--no-repeat-ngram-size`." * bool(card.setting("no_repeat_ngram_size")),
        card.shell(["vllm", "serve", *model, "--host", "127.0.0.1"]),
    ]
