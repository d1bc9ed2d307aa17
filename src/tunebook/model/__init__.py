"""Changes to a model in memory: initialising, freezing, adapting and replicating it."""

from tunebook.core.init import looks_uninitialised
from tunebook.model.attention import set_attention
from tunebook.model.lora import LORA_GROUP, inject_lora
from tunebook.model.parallel import replicate
from tunebook.model.parameters import apply_patterns, count_parameters, freeze_groups, group_of, has_dropout, matches
from tunebook.model.recompute import enable_recompute
from tunebook.model.tiny import draw_tiny_weights, save_tiny
from tunebook.model.wrappers import delegate, language_backbone

__all__ = [
    "set_attention", "looks_uninitialised", "LORA_GROUP", "replicate", "apply_patterns", "count_parameters",
    "freeze_groups", "group_of", "matches", "enable_recompute", "draw_tiny_weights", "save_tiny", "delegate",
    "language_backbone", "inject_lora", "has_dropout",
]  # fmt: skip
