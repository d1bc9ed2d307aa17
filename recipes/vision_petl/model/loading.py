"""A backbone with its tuners and head, new or as a run left it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel

from tunebook import InputError, first_few, initialise_parameters, log, resolve_device, resolve_dtype, seeded
from tunebook.hardware import use_fastest_products
from tunebook.model import enable_recompute
from tunebook.sources import Source
from tunebook.training import evaluating
from tunebook.weights import load_overlays, stored_name

from ..config import Config
from .backbone import MULTI_LABEL, Backbone, arrange_head, describe, load_backbone, own_classes
from .methods import Choice, attach
from .tuners import Prompt


@dataclass(frozen=True)
class Loaded:
    model: PreTrainedModel
    dtype: torch.dtype
    classes: list[str]
    choice: Choice
    tuning: dict[str, Any]  # what tuning.json holds
    changed: set[str]  # the tensors that the backbone's folder cannot supply


class Logits(nn.Module):
    """Takes images [B, 3, H, W], or cached features [B, F] that only the head still has to see."""

    def __init__(self, module: PreTrainedModel) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return (Backbone(self.module).heads[0](inputs) if inputs.ndim == 2 else self.module(inputs).logits).float()


def tuned_setup(source: Source) -> tuple[list[str], Choice]:
    """The classes and methods of a source that is a classifier already."""
    if source.tuning and "methods" not in source.tuning:
        raise InputError(f"{source.name} is not in this recipe's own format. --load the run, or a merged model")
    if source.tuning:
        return source.tuning["classes"], source.tuning["methods"]
    if classes := own_classes(source.folder):
        return classes, {}
    raise InputError(f"{source.name} is a bare backbone with no classes. Train on it first, and --load that run")


def as_trained(config: Config, source: Source) -> Config:
    """A classifier knows whether it is multi-label, and how it sees an image."""
    is_multi = (
        source.tuning.get("multi_label") if source.tuning else describe(source.folder).problem_type == MULTI_LABEL
    )
    if not is_multi and (config.multi_label or config.thresholds):
        raise InputError(f"{source.name} gives each image one class: it was trained without --multi-label")
    return replace(with_trained_view(config, source), multi_label=bool(is_multi))


def with_trained_view(config: Config, source: Source) -> Config:
    """A classifier that has no record of its view was trained with that of its image processor."""
    if "whole_image" not in config.left_to_data or source.trained_with("whole_image") is not None:
        return config
    log.info("%s gets images as its own processor frames them", source.name)
    return replace(config, whole_image=False)


def load_model(config: Config, source: Source, classes: list[str], choice: Choice) -> Loaded:
    """Weights stay in fp32, frozen ones too: these models are small, and autocast does the rest."""
    device = resolve_device(config.device)
    dtype = resolve_dtype(config.dtype, device, describe(source.folder).dtype)

    model, missing = load_backbone(
        source.folder, classes, config.attn_impl, config.image_size, is_tuned=bool(source.overlays)
    )
    model.config.problem_type = MULTI_LABEL if config.multi_label else None
    from_backbone = {name for name in model.state_dict() if not name.startswith(Backbone(model).head_prefixes)}
    with seeded(config.seed, "tuners"):
        attach(Backbone(model), choice)
    added = {stored_name(name) for name in model.state_dict()} - from_backbone

    overlaid = _load_tuned_weights(model, source, classes)
    if source.overlays and (absent := sorted(added - overlaid)):
        raise InputError(f"{source.name} lacks {first_few(absent)}")
    lacking = [name for name in model.state_dict() if stored_name(name) in set(missing) - overlaid]
    initialised = initialise_parameters(model, config.init_strategy, lacking, seed=config.seed)

    use_fastest_products(model)
    if config.recompute and not model.supports_gradient_checkpointing:
        raise InputError(f"transformers cannot --recompute a model of type {model.config.model_type}")
    if config.recompute:
        enable_recompute(model)
    tuning: dict[str, Any] = {"base_model_name_or_path": source.base_name, "methods": choice, "classes": classes}
    tuning |= {"revision": source.base_revision} if source.base_revision else {}
    tuning |= {"multi_label": True} if config.multi_label else {}
    return Loaded(model.to(device), dtype, classes, choice, tuning, added | overlaid | {*map(stored_name, initialised)})


def _load_tuned_weights(model: PreTrainedModel, source: Source, classes: list[str]) -> set[str]:
    """One run after the other, since a later one may have added classes. Returns the names that they held."""
    if not source.below:
        return set()
    own = (source.tuning or {}).get("classes", classes)
    if own != classes:
        arrange_head(model, classes, own)
    names = _load_tuned_weights(model, source.below, own)
    names |= load_overlays(model, replace(source, overlays=source.overlays[-1:]))
    if own != classes:
        arrange_head(model, own, classes)
    return names


def start_prompts(loaded: Loaded, blank: torch.Tensor, seed: int) -> None:
    """For new deep prompts. A smooth random image serves, so that they do not depend on the data."""
    for tuner in loaded.model.tuners.children():
        if isinstance(tuner, Prompt):
            with seeded(seed, "prompts"), evaluating(loaded.model, torch.float32) as device:
                image = functional.interpolate(torch.randn(1, 3, 8, 8), blank.shape[1:], mode="bilinear")
                tuner.start_as_patches(Backbone(loaded.model), image.to(device))


def require_it_runs(loaded: Loaded, blank: torch.Tensor, config: Config) -> None:
    """Some models take only the size that they were made for, and each says so in its own way."""
    if config.image_size or not Backbone(loaded.model).architecture:
        try:
            with evaluating(loaded.model, loaded.dtype) as device:
                loaded.model(blank[None].to(device))
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"this model cannot run on images of {blank.shape[2]} x {blank.shape[1]}: {error}"
            ) from None
