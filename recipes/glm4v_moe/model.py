"""Brings the model up: build on the meta device, add LoRA, freeze, set dtypes, shard, read this rank's slices."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.models.glm4v_moe import modeling_glm4v_moe as modeling

from tunebook.core.fused import operators
from tunebook.core.fused.attach import Fusable, fuse
from tunebook.core.hardware import ranks
from tunebook.core.hardware.device import resolve_device
from tunebook.core.hardware.dtype import resolve_dtype
from tunebook.core.language.loss import enable_chunked_loss
from tunebook.core.language.packing import enable_packing
from tunebook.core.model.conv3d import patch_conv3d
from tunebook.core.model.helpers import enable_recompute, language_backbone, resolve_attention, set_attention
from tunebook.core.model.lora import add_lora, choose_lora
from tunebook.core.model.parallel import shard
from tunebook.core.model.parameters import set_storage_dtypes
from tunebook.core.weights.load import build_empty, load_weights, read_config
from tunebook.core.weights.source import Source

from .config import Config
from .freeze import LORA_MODULES, LORA_PARAMETERS, freeze
from .tower import enable_tower

MODEL_TYPE = "glm4v_moe"
EMBEDDING_STD = 0.02
FUSABLE = Fusable(
    rms_norms=(modeling.Glm4vMoeTextRMSNorm, modeling.Glm4vMoeRMSNorm),
    rotary={
        modeling.Glm4vMoeTextAttention: ("apply_rotary_pos_emb", operators.rotary),
        modeling.Glm4vMoeVisionAttention: ("apply_rotary_pos_emb_vision", operators.patch_rotary),
    },
)


@dataclass(frozen=True)
class Loaded:
    model: PreTrainedModel
    dtype: torch.dtype
    lora: dict[str, Any] | None
    changed: set[str]  # the tensors that did not come from the base folder


def load_config(source: Source) -> PreTrainedConfig:
    return CONFIG_MAPPING[MODEL_TYPE].from_dict(read_config(source.folder, MODEL_TYPE))


def build_model(
    config: Config, source: Source, attention: str = "sdpa"
) -> tuple[PreTrainedModel, dict[str, Any] | None]:
    """The model on the meta device, and its LoRA settings."""
    model_config = load_config(source)
    set_attention(model_config, attention)
    model = build_empty(AutoModelForImageTextToText.from_config, model_config)
    lora = choose_lora(model, config, source, LORA_MODULES, LORA_PARAMETERS)
    if lora:
        add_lora(model, lora)
    return model, lora


def load_model(config: Config, source: Source, *, training: bool) -> Loaded:
    device = resolve_device(config.device)
    dtype = resolve_dtype(config.dtype, device, load_config(source).dtype)

    model, lora = build_model(config, source, resolve_attention(config.attn_impl, device, dtype))
    if training:
        freeze(model, config)
    else:
        model.requires_grad_(False)
    set_storage_dtypes(model, dtype)

    patch_conv3d(model)
    enable_packing(language_backbone(model))
    enable_chunked_loss(model)
    fuse(model, FUSABLE, config, device)
    if config.recompute:
        enable_recompute(model)

    shard(model, units(model), device, dtype, config.mesh(ranks.world_size()))
    enable_tower(model)
    changed = load_weights(model, source, device, config, embedding_std=EMBEDDING_STD, on_host=config.cpu_offload)
    return Loaded(model, dtype, lora, changed)


def units(model: PreTrainedModel) -> list[nn.Module]:
    """The FSDP2 units below the root, inner ones first."""
    tower, decoder = model.model.visual, model.model.language_model
    return [*tower.blocks, tower.merger, tower, decoder.embed_tokens, *decoder.layers, model.lm_head]


def routers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, modeling.Glm4vMoeTextTopkRouter)]


def balance_loss(model: PreTrainedModel, router_logits: list[torch.Tensor]) -> torch.Tensor:
    sizes = model.config.text_config
    return modeling.load_balancing_loss_func(tuple(router_logits), sizes.n_routed_experts, sizes.num_experts_per_tok)
