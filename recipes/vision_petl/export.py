"""Writes the tuned weights alone, or folds them into a plain transformers classifier."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tunebook import InputError, log, save_model
from tunebook.sources import Source, plan_export
from tunebook.weights import Tuned, add_run_scores, export_tuned_weights

from .config import Config
from .data import Preprocessor
from .model.backbone import Backbone
from .model.loading import Loaded, as_trained, load_model, tuned_setup
from .model.methods import METHODS, Choice
from .model.positions import store_interpolated
from .model.view import is_timm
from .scores.rejection import THRESHOLD_KEY, stored_threshold
from .verbs.card import write_card
from .verbs.formats import export_onnx, export_peft, require_onnx


def export(loaded: Loaded, preprocess: Preprocessor, folder: Path, args: dict[str, Any]) -> None:
    tuned = Tuned.in_memory(loaded.model, loaded.changed)
    export_tuned_weights(tuned, loaded.tuning, folder, args=args, processor=preprocess)


def require_mergeable(choice: Choice) -> None:
    def merges(name: str) -> bool:
        return not METHODS[name].includes and (METHODS[name].tuner is None or hasattr(METHODS[name].tuner, "merge"))

    if stubborn := [name for name in choice if not merges(name)]:
        raise InputError(
            f"{' and '.join(stubborn)} cannot be merged: a plain classifier has no place for the layers or tokens "
            f"added. Only {', '.join(filter(merges, METHODS))} change nothing but the backbone's own weights"
        )


def _with_the_runs_view(config: Config, source: Source) -> Config:
    """An export shows images to the model as its training did."""
    return replace(
        config, image_size=source.trained_with("image_size"), whole_image=bool(source.trained_with("whole_image"))
    )


def run_export(config: Config) -> None:
    if config.export_format == "onnx":
        require_onnx()
    name = "merged" if config.merge else "export" if config.export_format == "same" else config.export_format
    source, folder, args = plan_export(config, name)
    classes, choice = tuned_setup(source)
    config = _with_the_runs_view(as_trained(config, source), source)
    if config.merge:
        require_mergeable(choice)
    loaded = load_model(replace(config, device="cpu"), source, classes, choice)
    model, preprocess = loaded.model.requires_grad_(False), Preprocessor(config, source)
    threshold = stored_threshold(source)
    if threshold is not None:
        loaded.tuning[THRESHOLD_KEY] = threshold
    if threshold is not None or hasattr(model.config, THRESHOLD_KEY):  # A merged base's is not of these weights.
        setattr(model.config, THRESHOLD_KEY, threshold)
    if is_timm(preprocess.processor):
        model.config.pretrained_cfg = model.config.pretrained_cfg | preprocess.processor.data_config
    if config.export_format != "same":
        (export_onnx if config.export_format == "onnx" else export_peft)(loaded, preprocess, folder, args)
    elif config.merge or not source.tuning:
        with torch.no_grad():
            for tuner in model.tuners.values():
                tuner.merge(Backbone(model))
        del model.tuners
        if config.image_size:
            store_interpolated(model, config.image_size)
        save_model(model, folder, processor=preprocess, args=args, max_shard_bytes=config.max_shard_bytes)
    else:
        export(loaded, preprocess, folder, args)
    write_card(folder, source, config)
    add_run_scores(folder, source, config)
    log.info("exported to %s", folder)
