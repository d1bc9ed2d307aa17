"""The model card's lines for loading an export, and its classes."""

import inspect
import math
from pathlib import Path
from typing import Any

from tunebook import read_json
from tunebook.sources import Source
from tunebook.weights import Card, save_card

from ..config import NONE_OF_THESE, Config
from ..model.backbone import MULTI_LABEL, load_processor
from ..model.dinov3 import CLASSIFIERS
from ..model.positions import INTERPOLATE, TABLES, asks_to_interpolate
from ..scores.rejection import THRESHOLD_KEY
from .formats import ONNX_FILE
from .plain_view import plain_view
from .standalone import IMPORTS, open_image, to_pixels

CLASSES_SHOWN = 50

WITH_TUNEBOOK = """
import tunebook

{loading}
print(model.predict("a.png")["prediction"])
"""
OPENING = """
import json
from pathlib import Path
{imports}

{source}

image = open_image("a.png"{white_level})
described = json.loads(Path("config.json").read_bytes())
classes = described.get("label_names") or [described["id2label"][str(n)] for n in range({count})]
"""
WITH_PROCESSOR = """
from transformers import AutoImageProcessor

pixels = AutoImageProcessor.from_pretrained(".")(image, return_tensors="pt")["pixel_values"]
"""
STOCK_CLASS = "from transformers import AutoModelForImageClassification as Model"
OWN_CLASS = """
import torch
from torch import nn
from transformers import {base}
from transformers.modeling_outputs import ImageClassifierOutput

{source}
Model = {name}
"""
WITH_ONNX = """
import onnxruntime

logits = onnxruntime.InferenceSession("model.onnx").run(None, {"pixel_values": np.asarray(pixels)})[0]
"""
ONE_CLASS = "print(classes[int(logits.argmax())])"
ONE_CLASS_OR_NONE = """
confidence = 1 / np.exp((logits - logits.max()).tolist()).sum()
print(classes[int(logits.argmax())] if confidence >= {threshold} else {none!r})
"""
MANY_CLASSES = (
    "print([name for number, name in enumerate(classes) if logits[0, number] >= {logit:.6g}])"
    "  # a probability of {threshold}"
)


def write_card(folder: Path, source: Source, config: Config) -> None:
    save_card(folder, source, config, task="image-classification", usage=usage)


def usage(card: Card) -> list[str]:
    if card.is_whole:
        described = read_json(card.folder / "config.json")
        numbered = sorted(described.get("id2label", {}).items(), key=lambda pair: int(pair[0]))
        classes = described.get("label_names") or [name for _, name in numbered]
        white_level = f", white_level={int(level)}" if (level := card.setting("white_level")) else ""
        opening = OPENING.format(
            imports=IMPORTS, source=inspect.getsource(open_image), white_level=white_level, count=len(classes)
        )
        title, *lines = _without_tunebook(card, described.get("model_type", ""))
        paragraphs = [
            title,
            card.python("\n\n".join(part.strip("\n") for part in (opening, *lines)), _answer(card, described)),
        ]
    else:
        classes, methods = card.tuning["classes"], ", ".join(map(card.code, card.tuning["methods"]))
        paragraphs = [
            f"Only tunebook loads these weights, which were tuned with {methods}. If that method adds no layers or "
            f"tokens, `tunebook {card.recipe} export --load . --merge --save ../merged` writes a plain classifier."
        ]
    is_ours = not card.is_whole or any(card.folder.glob("model*.safetensors"))
    names = ", ".join(map(card.code, classes[:CLASSES_SHOWN]))
    more = f", and {len(classes) - CLASSES_SHOWN} more" if len(classes) > CLASSES_SHOWN else ""
    return [
        *[card.python(WITH_TUNEBOOK.format(loading=card.loading()))] * is_ours,
        *paragraphs,
        "## Classes",
        f"There are {len(classes)}: {names}{more}.",
    ]


def _answer(card: Card, described: dict[str, Any]) -> str:
    """The code from `logits` to what `predict` answers."""
    if described.get("problem_type") == MULTI_LABEL:
        threshold = card.setting("threshold")
        return MANY_CLASSES.format(logit=math.log(threshold / (1 - threshold)), threshold=threshold)
    least = described.get(THRESHOLD_KEY) if (given := card.setting("reject_threshold")) is None else given
    if card.setting("reject") and least is not None:
        return ONE_CLASS_OR_NONE.format(threshold=float(least), none=NONE_OF_THESE)
    return ONE_CLASS


def _without_tunebook(card: Card, model_type: str) -> list[str]:
    """A sentence, and the code from `image` to `logits`."""
    if (card.folder / ONNX_FILE).is_file():
        title = "ONNX Runtime runs it, on a batch of any size."
        if not (view := plain_view(load_processor(card.folder))):
            return [
                f"{title} Its image processor does more than resize and crop, so it needs transformers.",
                WITH_PROCESSOR,
                WITH_ONNX,
            ]
        pixels = f"{inspect.getsource(to_pixels)}\n\npixels = to_pixels(image, {view!r})"
        return [f"{title} These lines need only numpy, pillow and onnxruntime.", pixels, WITH_ONNX]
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
        return [
            "transformers loads it as a plain classifier.",
            WITH_PROCESSOR,
            imports,
            'model = Model.from_pretrained(".")',
            run,
        ]
    place = repr(card.hub_id or "path/to/base") + f", revision={card.revision!r}" * bool(card.hub_id and card.revision)
    base = (
        f'base = Model.from_pretrained({place}, config=AutoConfig.from_pretrained("."), ignore_mismatched_sizes=True)'
    )
    more_imports = "from peft import PeftModel\nfrom transformers import AutoConfig"
    loading = [WITH_PROCESSOR, imports, more_imports, base, 'model = PeftModel.from_pretrained(base, ".")']
    return ["peft loads the adapter and the head onto the backbone.", *loading, run]
