"""A large model on the meta device: built, adapted, frozen and patched, but without weights."""

from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tunebook.core.conv3d import patch_conv3d
from tunebook.hardware.products import use_fastest_products
from tunebook.model.attention import set_attention
from tunebook.model.lora import add_lora, choose_lora, with_dropout
from tunebook.model.nf4 import quantize_decoder
from tunebook.model.parameters import set_storage_dtypes
from tunebook.model.wrappers import language_backbone
from tunebook.settings.language import LoraSettings
from tunebook.sources.models import Source
from tunebook.vlm.building.parts import Parts
from tunebook.vlm.building.self_check import FastPaths
from tunebook.vlm.kernels.packing import enable_packing
from tunebook.vlm.kernels.routed import enable_routed_experts
from tunebook.vlm.objectives.loss import enable_chunked_loss
from tunebook.weights.adapters import adapter_settings
from tunebook.weights.load import build_empty
from tunebook.weights.overlays import overlaid_names


def build_without_weights(
    model_config: PreTrainedConfig, parts: Parts, config: LoraSettings, source: Source, attention: str = "sdpa"
) -> tuple[PreTrainedModel, dict[str, Any] | None]:
    """The model on the meta device with the source's adapters or new ones, and their settings."""
    set_attention(model_config, attention)  # Some vision encoders fix their attention class when they are built.
    model = build_empty(parts.build, model_config)
    lora = choose_lora(model, config, source, parts.lora_modules, [*parts.lora_parameters], parts.lora_targets)
    if source.tuning:
        lora = adapter_settings(model, source)
    if lora:
        add_lora(model, lora)
    if lora and config.lora_dropout is not None:
        lora = with_dropout(model, lora, config.lora_dropout)
    return model, lora


def choose_storage(
    model: PreTrainedModel, parts: Parts, config: LoraSettings, source: Source, dtype: torch.dtype, *, training: bool
) -> None:
    """Freezes, and then gives each weight its form: fp32 if it trains, else `dtype` or 4 bits."""
    if training:
        parts.freeze(model, config)
    else:
        model.requires_grad_(False)
    set_storage_dtypes(model, dtype)
    if config.quantize != "none":
        quantize_decoder(model, spared=overlaid_names(model, source))


def patch_model(parts: Parts, model: PreTrainedModel, paths: FastPaths) -> None:
    for patch in (patch_conv3d, *parts.patches, enable_routed_experts):
        patch(model)
    if paths.packing:
        enable_packing(language_backbone(model))
    if paths.chunked_loss:
        enable_chunked_loss(model)
    use_fastest_products(model)  # last, since the others look for plain linear layers
