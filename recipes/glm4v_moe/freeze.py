"""Which weights train."""

from torch import nn

from tunebook.model import LORA_GROUP, apply_patterns, freeze_groups, group_of

from .config import Config

GROUPS = {
    **LORA_GROUP,
    "vision_encoder": (
        "visual.patch_embed.",
        "visual.embeddings.",
        "visual.post_conv_layernorm.",
        "visual.blocks.",
        "visual.post_layernorm.",
    ),
    "projector": ("visual.downsample.", "visual.merger."),
    "text_decoder": ("language_model.", "lm_head."),
}

LORA_TARGETS = {
    "attention": r".*language_model.*\.self_attn\.[qkvo]_proj",
    "mlp": r".*language_model.*\.mlp\.(shared_experts\.)?(gate|up|gate_up|down)_proj",  # not the router, `mlp.gate`
    "tower": r".*visual\.blocks\..*",
    "projector": r".*visual\.merger\..*",
}
LORA_MODULES = f"{LORA_TARGETS['attention']}|{LORA_TARGETS['mlp']}"
LORA_PARAMETERS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def freeze(model: nn.Module, config: Config) -> None:
    has_lora = any(group_of(name, GROUPS) == "lora" for name, _ in model.named_parameters())
    frozen = {
        "vision_encoder": config.freeze_vision_encoder,
        "projector": config.freeze_projector,
        "text_decoder": config.freeze_text_decoder or has_lora,
    }
    freeze_groups(model, GROUPS, [group for group, is_frozen in frozen.items() if is_frozen])
    apply_patterns(model, config.freeze_part, config.train_part)
