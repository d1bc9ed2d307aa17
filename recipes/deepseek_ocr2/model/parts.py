"""Names the model's parts. `prepare` does the rest."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.models.deepseek_ocr2 import modeling_deepseek_ocr2 as modeling

from tunebook.sources import Source
from tunebook.vlm import Fusable, Loaded, Parts, build_without_weights, npu_operators, prepare

from ..config import Config
from ..freeze import LORA_MODULES, LORA_PARAMETERS, LORA_TARGETS, freeze
from .sam import fold_position_bias
from .source import load_config
from .vision_encoder import largest_pictures, run_vision_encoder, split_pictures, take_views_in_turns


def units(model: PreTrainedModel) -> list[nn.Module]:
    """The FSDP2 units below the root."""
    encoder, decoder = model.model.vision_tower, model.model.language_model
    return [
        *encoder.sam_encoder.layers,
        *encoder.vision_encoder.layers,
        decoder.embed_tokens,
        *decoder.layers,
        model.lm_head,
    ]


def example_picture(_model_config: Any) -> dict[str, torch.Tensor]:
    """One small global view, for the self-check."""
    return {"pixel_values": torch.randn(1, 3, 128, 128), "num_local_patches": torch.tensor([0])}


PARTS = Parts(
    units=units,
    freeze=freeze,
    lora_modules=LORA_MODULES,
    lora_parameters=LORA_PARAMETERS,
    lora_targets=LORA_TARGETS,
    example_picture=example_picture,
    tower=run_vision_encoder,
    split_pictures=split_pictures,
    patches=[fold_position_bias, take_views_in_turns],
    largest_pictures=largest_pictures,
    fusable=Fusable(
        rms_norms=(modeling.DeepseekOcr2TextRMSNorm, modeling.DeepseekOcr2VisionRMSNorm),
        rotary={
            modeling.DeepseekOcr2TextAttention: ("apply_rotary_pos_emb", npu_operators.rotary),
            modeling.DeepseekOcr2VisionAttention: ("apply_rotary_pos_emb", npu_operators.rotary),
        },
    ),
)


def build_model(config: Config, source: Source, image_token_id: int) -> tuple[PreTrainedModel, dict[str, Any] | None]:
    return build_without_weights(load_config(source.folder, image_token_id), PARTS, config, source)


def load_model(config: Config, source: Source, processor: Any, *, training: bool, data: Any = (None, None)) -> Loaded:
    model_config = load_config(source.folder, processor.image_token_id)
    return prepare(model_config, PARTS, config, source, training=training, data=data)
