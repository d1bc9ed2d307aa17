"""Names the model's parts. `prepare` does the rest."""

from typing import Any

from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.glm4v import modeling_glm4v as dense
from transformers.models.glm4v_moe import modeling_glm4v_moe as moe

from tunebook import InputError
from tunebook.sources import Source, read_config
from tunebook.vlm import Fusable, Loaded, Parts, build_without_weights, npu_operators, prepare

from ..config import Config
from ..freeze import LORA_MODULES, LORA_PARAMETERS, LORA_TARGETS, freeze
from .vision_encoder import PATCHES, example_picture, largest_pictures, run_vision_encoder, split_pictures


def units(model: PreTrainedModel) -> list[nn.Module]:
    """The FSDP2 units below the root, inner ones first."""
    encoder, decoder = model.model.visual, model.model.language_model
    return [*encoder.blocks, encoder.merger, encoder, decoder.embed_tokens, *decoder.layers, model.lm_head]


PARTS = Parts(
    units=units,
    freeze=freeze,
    lora_modules=LORA_MODULES,
    lora_parameters=LORA_PARAMETERS,
    lora_targets=LORA_TARGETS,
    tower=run_vision_encoder,
    split_pictures=split_pictures,
    example_picture=example_picture,
    patches=PATCHES,
    largest_pictures=largest_pictures,
    fusable=Fusable(
        rms_norms=(moe.Glm4vMoeTextRMSNorm, moe.Glm4vMoeRMSNorm, dense.Glm4vRMSNorm),
        rotary={
            moe.Glm4vMoeTextAttention: ("apply_rotary_pos_emb", npu_operators.rotary),
            moe.Glm4vMoeVisionAttention: ("apply_rotary_pos_emb_vision", npu_operators.patch_rotary),
            # The dense decoder turns neighbouring pairs, not halves, so it keeps its own.
            dense.Glm4vVisionAttention: ("apply_rotary_pos_emb_vision", npu_operators.patch_rotary),
        },
    ),
)


def load_config(source: Source) -> PreTrainedConfig:
    described = read_config(source.folder, *Config.MODEL_TYPES)
    return CONFIG_MAPPING[described["model_type"]].from_dict(described)


def build_model(config: Config, source: Source) -> tuple[PreTrainedModel, dict[str, Any] | None]:
    return build_without_weights(load_config(source), PARTS, config, source)


def load_model(config: Config, source: Source, *, training: bool, data: Any = (None, None)) -> Loaded:
    model_config = load_config(source)
    if training and (config.router_aux_loss or config.router_bias_rate) and model_config.model_type != "glm4v_moe":
        raise InputError(f"{source.name} has no routers, so it takes neither --router-aux-loss nor --router-bias-rate")
    return prepare(model_config, PARTS, config, source, training=training, data=data)
