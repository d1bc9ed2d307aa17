"""Brings the model up: build on the meta device, add LoRA, freeze, set dtypes, shard, read this rank's slices."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.models.glm4v_moe.modeling_glm4v_moe import Glm4vMoeTextTopkRouter, load_balancing_loss_func

from tunebook.core.hardware import ranks
from tunebook.core.hardware.device import resolve_device
from tunebook.core.hardware.dtype import resolve_dtype
from tunebook.core.language.loss import enable_chunked_loss
from tunebook.core.language.packing import enable_packing
from tunebook.core.model.conv3d import patch_conv3d
from tunebook.core.model.helpers import enable_recompute, language_backbone, require_attention, set_attention
from tunebook.core.model.lora import add_lora, choose_lora
from tunebook.core.model.parallel import shard
from tunebook.core.model.parameters import set_storage_dtypes
from tunebook.core.weights.load import build_empty, load_weights, read_config
from tunebook.core.weights.source import Source

from .config import Config
from .freeze import LORA_MODULES, LORA_PARAMETERS, freeze

MODEL_TYPE = "glm4v_moe"
EMBEDDING_STD = 0.02


@dataclass(frozen=True)
class Loaded:
    model: PreTrainedModel
    dtype: torch.dtype
    lora: dict[str, Any] | None
    changed: set[str]  # the tensors that did not come from the base folder


def load_config(source: Source) -> PreTrainedConfig:
    return CONFIG_MAPPING[MODEL_TYPE].from_dict(read_config(source.folder, MODEL_TYPE))


def build_model(config: Config, source: Source) -> tuple[PreTrainedModel, dict[str, Any] | None]:
    """The model on the meta device, and its LoRA settings."""
    model_config = load_config(source)
    set_attention(model_config, config.attn_impl)
    model = build_empty(AutoModelForImageTextToText.from_config, model_config)
    lora = choose_lora(model, config, source, LORA_MODULES, LORA_PARAMETERS)
    if lora:
        add_lora(model, lora)
    return model, lora


def load_model(config: Config, source: Source, *, training: bool) -> Loaded:
    device = resolve_device(config.device)
    dtype = resolve_dtype(config.dtype, device, load_config(source).dtype)
    require_attention(config.attn_impl, dtype)

    model, lora = build_model(config, source)
    if training:
        freeze(model, config)
    else:
        model.requires_grad_(False)
    set_storage_dtypes(model, dtype)

    patch_conv3d(model)
    enable_packing(language_backbone(model))
    enable_chunked_loss(model)
    if config.recompute:
        enable_recompute(model)

    shard(model, units(model), device, dtype, config.mesh(ranks.world_size()))
    changed = load_weights(model, source, device, config, embedding_std=EMBEDDING_STD, on_host=config.cpu_offload)
    return Loaded(model, dtype, lora, changed)


def units(model: PreTrainedModel) -> list[nn.Module]:
    """The FSDP2 units below the root, inner ones first."""
    tower, decoder = model.model.visual, model.model.language_model
    return [*tower.blocks, tower.merger, tower, decoder.embed_tokens, *decoder.layers, model.lm_head]


def routers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, Glm4vMoeTextTopkRouter)]


def balance_loss(model: PreTrainedModel, router_logits: list[torch.Tensor]) -> torch.Tensor:
    sizes = model.config.text_config
    return load_balancing_loss_func(tuple(router_logits), sizes.n_routed_experts, sizes.num_experts_per_tok)
