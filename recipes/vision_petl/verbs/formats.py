"""Exports for other libraries: a LoRA adapter for peft, and the whole classifier as ONNX."""

import logging
import re
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer

from tunebook import InputError, RunError, first_few, log, seeded, without_secrets
from tunebook.model import LORA_GROUP
from tunebook.weights import export_folder

from ..data import Preprocessor
from ..model.backbone import Backbone
from ..model.loading import Loaded, Logits

ONNX_FILE = "model.onnx"
ONNX_TOLERANCE = 1e-3  # of the largest logit, or of 1


def _describe(loaded: Loaded, preprocess: Preprocessor, folder: Path) -> None:
    """config.json has the classes, and for timm also the preprocessing."""
    loaded.model.config.save_pretrained(folder)
    preprocess.save_pretrained(folder)


def export_peft(loaded: Loaded, preprocess: Preprocessor, folder: Path, args: dict[str, Any]) -> None:
    head = Backbone(loaded.model).head_prefixes
    if loaded.choice.keys() - {"linear"} != {"lora"}:
        raise InputError(f"peft's format holds lora alone, and this model has {', '.join(loaded.choice) or 'no tuner'}")
    others = [name for name in loaded.changed if not any(part in name for part in (*head, *LORA_GROUP["lora"]))]
    if others:
        raise InputError(
            f"peft's format holds LoRA and the head, but {first_few(sorted(others))} changed too. Use --merge"
        )
    layers = {name: layer for name, layer in loaded.model.named_modules() if isinstance(layer, LoraLayer)}
    ranks = {name: max(layer.r.values()) for name, layer in layers.items()}
    usual = max(ranks.values())
    pattern = {re.escape(name): rank for name, rank in ranks.items() if rank != usual}
    settings = LoraConfig(
        r=usual,
        lora_alpha=usual,
        rank_pattern=pattern,
        alpha_pattern=pattern,
        target_modules=[*ranks],
        modules_to_save=[prefix.removesuffix(".") for prefix in head],
    )
    # peft names the tensors itself, since it alone knows which names it will look for.
    factors = {name: value for name, value in loaded.model.state_dict().items() if ".lora_" in name}
    for name, layer in layers.items():
        loaded.model.set_submodule(name, layer.get_base_layer())
    del loaded.model.peft_config
    model = get_peft_model(loaded.model, settings)
    model.get_base_model().load_state_dict(factors, strict=False)
    settings.base_model_name_or_path = without_secrets(loaded.tuning["base_model_name_or_path"])
    settings.revision = loaded.tuning.get("revision")
    with export_folder(folder, args) as partial:
        model.save_pretrained(str(partial), save_embedding_layers=False)
        (partial / "README.md").unlink()
        _describe(loaded, preprocess, partial)


def require_onnx() -> None:
    if not (find_spec("onnxscript") and find_spec("onnxruntime")):
        raise InputError("--export-format onnx needs two packages: pip install onnxscript onnxruntime")


def export_onnx(loaded: Loaded, preprocess: Preprocessor, folder: Path, args: dict[str, Any]) -> None:
    """It takes `pixel_values` in a batch of any size, and gives `logits`."""
    import onnxruntime

    model = Logits(loaded.model).eval()
    with seeded("onnx"):
        pixels = torch.randn(3, *preprocess.blank.shape)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with export_folder(folder, args) as partial, warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            model,
            (pixels[:2],),
            input_names=["pixel_values"],
            output_names=["logits"],
            dynamic_shapes=[{0: "batch"}],
            verbose=False,
        )
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
        program.save(partial / ONNX_FILE)
        session = onnxruntime.InferenceSession(partial / ONNX_FILE, providers=["CPUExecutionProvider"])
        expected, found = model(pixels), torch.from_numpy(session.run(None, {"pixel_values": pixels.numpy()})[0])
        difference = (found - expected).abs().max().item()
        if not difference <= ONNX_TOLERANCE * max(1, expected.abs().max().item()):
            raise RunError(f"the ONNX model's logits differ from the model's by {difference:.2g}; nothing was exported")
        log.info("ONNX Runtime gives the model's logits to within %.1g", difference)
        _describe(loaded, preprocess, partial)
