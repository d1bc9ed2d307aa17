"""Which weights train."""

from torch import nn

from tunebook.core.model import LORA_GROUP, apply_patterns, freeze_groups, group_of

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

# Attention, the dense and shared MLPs, and the routed experts. Not the router, `mlp.gate`.
LORA_MODULES = r".*language_model\.layers\.\d+\.(self_attn\.[qkvo]_proj|mlp\.(shared_experts\.)?(gate|up|down)_proj)"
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
