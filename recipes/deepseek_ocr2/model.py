"""Brings the model up: build on the meta device, add LoRA, freeze, set dtypes, shard, read this rank's slices."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForImageTextToText, PreTrainedModel
from transformers.models.deepseek_ocr2 import modeling_deepseek_ocr2 as modeling

from tunebook.core.fused import operators
from tunebook.core.fused.attach import Fusable, fuse
from tunebook.core.hardware import ranks
from tunebook.core.hardware.device import resolve_device
from tunebook.core.hardware.dtype import resolve_dtype
from tunebook.core.language.loss import enable_chunked_loss
from tunebook.core.language.packing import enable_packing
from tunebook.core.language.pictures import enable_pictures
from tunebook.core.model.helpers import enable_recompute, language_backbone, set_attention
from tunebook.core.model.lora import add_lora, choose_lora
from tunebook.core.model.parallel import shard
from tunebook.core.model.parameters import set_storage_dtypes
from tunebook.core.weights.load import build_empty, load_weights
from tunebook.core.weights.source import Source

from .config import Config
from .freeze import LORA_MODULES, LORA_PARAMETERS, freeze
from .sam import fold_position_bias
from .source import load_config

EMBEDDING_STD = 0.02
FUSABLE = Fusable(
    rms_norms=(modeling.DeepseekOcr2TextRMSNorm, modeling.DeepseekOcr2VisionRMSNorm),
    rotary={
        modeling.DeepseekOcr2TextAttention: ("apply_rotary_pos_emb", operators.rotary),
        modeling.DeepseekOcr2VisionAttention: ("apply_rotary_pos_emb", operators.rotary),
    },
)


@dataclass(frozen=True)
class Loaded:
    model: PreTrainedModel
    dtype: torch.dtype
    lora: dict[str, Any] | None
    changed: set[str]  # the tensors that did not come from the base folder


def build_model(config: Config, source: Source, image_token_id: int) -> tuple[PreTrainedModel, dict[str, Any] | None]:
    """The model on the meta device, and its LoRA settings."""
    model_config = load_config(source.folder, image_token_id)
    set_attention(model_config, config.attn_impl)  # SAM's attention class is fixed at construction
    model = build_empty(AutoModelForImageTextToText.from_config, model_config)
    lora = choose_lora(model, config, source, LORA_MODULES, LORA_PARAMETERS)
    if lora:
        add_lora(model, lora)
    return model, lora


def load_model(config: Config, source: Source, processor: Any, *, training: bool) -> Loaded:
    device = resolve_device(config.device)
    dtype = resolve_dtype(config.dtype, device, load_config(source.folder).dtype)

    model, lora = build_model(config, source, processor.image_token_id)
    if training:
        freeze(model, config)
    else:
        model.requires_grad_(False)
    set_storage_dtypes(model, dtype)

    fold_position_bias(model)
    enable_packing(language_backbone(model))
    enable_chunked_loss(model)
    fuse(model, FUSABLE, config, device)
    if config.recompute:
        enable_recompute(model)

    shard(model, units(model), device, dtype, config.mesh(ranks.world_size()))
    enable_pictures(model)
    changed = load_weights(model, source, device, config, embedding_std=EMBEDDING_STD, on_host=config.cpu_offload)
    return Loaded(model, dtype, lora, changed)


def units(model: PreTrainedModel) -> list[nn.Module]:
    """The FSDP2 units below the root."""
    tower, decoder = model.model.vision_tower, model.model.language_model
    return [
        *tower.sam_encoder.layers,
        *tower.vision_encoder.layers,
        decoder.embed_tokens,
        *decoder.layers,
        model.lm_head,
    ]
