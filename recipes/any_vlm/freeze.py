"""Which weights train."""

from transformers import PreTrainedModel

from tunebook.model import LORA_GROUP, apply_patterns, freeze_groups, group_of
from tunebook.vlm import find_anatomy

from .config import Config


def groups_of(model: PreTrainedModel) -> dict[str, tuple[str, ...]]:
    """A weight is in the first that matches, and the projector may lie inside the vision encoder."""
    parts = find_anatomy(model)
    return {
        **LORA_GROUP,
        "projector": parts.projector,
        "vision_encoder": (f"{parts.vision_encoder}.",),
        "text_decoder": (f"{parts.decoder}.", f"{parts.head}."),
    }


def freeze(model: PreTrainedModel, config: Config) -> None:
    groups = groups_of(model)
    has_lora = any(group_of(name, groups) == "lora" for name, _ in model.named_parameters())
    frozen = {
        "vision_encoder": config.freeze_vision_encoder,
        "projector": config.freeze_projector,
        "text_decoder": config.freeze_text_decoder or has_lora,
    }
    freeze_groups(model, groups, [group for group, is_frozen in frozen.items() if is_frozen])
    apply_patterns(model, config.freeze_part, config.train_part)
