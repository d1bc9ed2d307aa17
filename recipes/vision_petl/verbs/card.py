"""The model card's lines for loading an export, and its classes."""

import inspect
import math
from pathlib import Path

from tunebook import read_json
from tunebook.sources import Source
from tunebook.weights import Card, save_card

from ..config import Config
from ..model.backbone import MULTI_LABEL
from ..model.dinov3 import CLASSIFIERS
from ..model.positions import INTERPOLATE, TABLES, asks_to_interpolate
from .formats import ONNX_FILE

CLASSES_SHOWN = 50

WITH_TUNEBOOK = """
import tunebook

model = tunebook.load(".")
print(model.predict("a.png")["prediction"])
"""
PREPROCESSING = """
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor

config, processor = AutoConfig.from_pretrained("."), AutoImageProcessor.from_pretrained(".")
pixels = processor(Image.open("a.png").convert("RGB"), return_tensors="pt")["pixel_values"]
"""
STOCK_CLASS = "from transformers import AutoModelForImageClassification as Model"
OWN_CLASS = """
from typing import Any

import torch
from torch import nn
from transformers import {base}
from transformers.modeling_outputs import ImageClassifierOutput

{source}
Model = {name}
"""
WITH_ONNX = """
import onnxruntime

logits = onnxruntime.InferenceSession("model.onnx").run(None, {"pixel_values": pixels.numpy()})[0]
"""
ONE_CLASS = "print(config.id2label[int(logits.argmax())])"
MANY_CLASSES = (
    "print([name for number, name in config.id2label.items() if logits[0, number] >= {logit:.6g}])"
    "  # a probability of {threshold}"
)


def write_card(folder: Path, source: Source, config: Config) -> None:
    save_card(folder, source, config, task="image-classification", usage=usage)


def usage(card: Card) -> list[str]:
    if card.is_whole:
        described = read_json(card.folder / "config.json")
        classes = described.get("label_names") or [*described.get("id2label", {}).values()]
        grey = " These lines do not scale grey images of 16 bits, as tunebook does." * bool(card.setting("white_level"))
        threshold = card.setting("threshold")
        many = MANY_CLASSES.format(logit=math.log(threshold / (1 - threshold)), threshold=threshold)
        last = many if described.get("problem_type") == MULTI_LABEL else ONE_CLASS
        title, *lines = _without_tunebook(card, described.get("model_type", ""))
        paragraphs = [title + grey, card.python(PREPROCESSING, *lines, last)]
    else:
        classes, methods = card.tuning["classes"], ", ".join(map(card.code, card.tuning["methods"]))
        paragraphs = [
            f"Only tunebook loads these weights, which were tuned with {methods}. If that method adds no layers or "
            "tokens, `tunebook vision_petl export --load . --merge --save ../merged` writes a plain classifier."
        ]
    is_ours = not card.is_whole or any(card.folder.glob("model*.safetensors"))
    names = ", ".join(map(card.code, classes[:CLASSES_SHOWN]))
    more = f", and {len(classes) - CLASSES_SHOWN} more" if len(classes) > CLASSES_SHOWN else ""
    return [
        *[card.python(WITH_TUNEBOOK)] * is_ours,
        *paragraphs,
        "## Classes",
        f"There are {len(classes)}: {names}{more}.",
    ]


def _without_tunebook(card: Card, model_type: str) -> list[str]:
    """A sentence, and the code from `pixels` to `logits`."""
    if (card.folder / ONNX_FILE).is_file():
        return ["ONNX Runtime runs it, on a batch of any size.", WITH_ONNX]
    imports = STOCK_CLASS
    if own := CLASSIFIERS.get(model_type):
        imports = OWN_CLASS.format(base=own.__base__.__name__, source=inspect.getsource(own), name=own.__name__)
    is_adapter = (card.folder / "adapter_config.json").is_file()
    # A merged model of these types has its positions at the new size.
    interpolates = (
        card.setting("image_size") and (is_adapter or model_type not in TABLES) and asks_to_interpolate(model_type)
    )
    run = f"logits = model(pixel_values=pixels{f', {INTERPOLATE}=True' * bool(interpolates)}).logits"
    if not is_adapter:
        return ["transformers loads it as a plain classifier.", imports, 'model = Model.from_pretrained(".")', run]
    place = repr(card.hub_id or "path/to/base") + f", revision={card.revision!r}" * bool(card.hub_id and card.revision)
    base = f"base = Model.from_pretrained({place}, config=config, ignore_mismatched_sizes=True)"
    loading = [imports, "from peft import PeftModel", base, 'model = PeftModel.from_pretrained(base, ".")']
    return ["peft loads the adapter and the head onto the backbone.", *loading, run]
