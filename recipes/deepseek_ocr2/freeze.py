"""Which weights train."""

from torch import nn

from tunebook.model import LORA_GROUP, apply_patterns, freeze_groups, group_of

from .config import Config

GROUPS = {
    **LORA_GROUP,
    "tokenizer": ("vision_tower.sam_encoder.",),
    "vis_encoder": ("vision_tower.vision_encoder.", "vision_tower.query_", "multi_modal_projector.", "view_separator"),
    "decoder": ("language_model.embed_tokens.", "language_model.layers."),
    "head": ("language_model.norm.", "lm_head."),
}

LORA_TARGETS = {
    "attention": r".*language_model.*\.self_attn\.[qkvo]_proj",
    "mlp": r".*language_model.*\.mlp\.(shared_experts\.)?(gate|up|down)_proj",  # not the router, `mlp.gate`
    "tower": r".*vision_tower\..*",
    "projector": r".*multi_modal_projector",
}
LORA_MODULES = f"{LORA_TARGETS['attention']}|{LORA_TARGETS['mlp']}"
LORA_PARAMETERS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def freeze(model: nn.Module, config: Config) -> None:
    has_lora = any(group_of(name, GROUPS) == "lora" for name, _ in model.named_parameters())
    frozen = {
        "tokenizer": config.freeze_tokenizer,
        "vis_encoder": config.freeze_vis_encoder,
        "decoder": config.freeze_decoder,
        "head": config.freeze_head,
    }
    freeze_groups(model, GROUPS, [group for group, is_frozen in frozen.items() if is_frozen or has_lora])
    apply_patterns(model, config.freeze_part, config.train_part)
