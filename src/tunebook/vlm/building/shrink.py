"""A small config with the structure of a large one. It goes by the names that transformers' configs usually have."""

import re
from copy import deepcopy
from typing import Any

import torch
from transformers import PreTrainedConfig

from tunebook.model.attention import nested_configs

HEADS = 2
WIDTHS = r".*(hidden|intermediate|embed|ffn|mlp|projection)_(size|dim)(_mlp)?|.*_channels"
LIMITS = {
    r"vocab_size": 256,
    r"num_(attention_)?heads": HEADS,
    r"n_routed_experts|num_(local_)?experts": 4,
    r"num_experts_per_tok": 2,
    r"n_group|topk_group": 1,
    # Lengths beyond which attention changes, so that short samples get there.
    r"sliding_window|attention_(chunk|window)_size|floor_scale|index_topk": 4,
}
TOKEN_IDS = r".*_token_(id|index)"


def shrink_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Sizes shrink and all else stays. So does the decoder's head width, on which rotary sections depend."""
    small = deepcopy(config)
    text = small.get_text_config()
    head_width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    limits = LIMITS | {WIDTHS: HEADS * head_width}
    new_ids: dict[int, int] = {}

    def shrunk(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(shrunk(name, item) for item in value)
        if type(value) is not int:
            return value
        if re.fullmatch(TOKEN_IDS, name):
            return new_ids.setdefault(value, len(new_ids) + 1)
        return min([value, *(limit for pattern, limit in limits.items() if re.fullmatch(pattern, name))])

    for part in nested_configs(small):
        _keep_each_kind_of_layer(part)
        if key_heads := getattr(part, "num_key_value_heads", None):
            part.num_key_value_heads = min(key_heads, HEADS if key_heads == part.num_attention_heads else 1)
        vars(part).update({name: shrunk(name, value) for name, value in vars(part).items()})
        part.dtype = torch.float32
    return small


def _keep_each_kind_of_layer(config: PreTrainedConfig) -> None:
    values = vars(config)
    depth = next((name for name in ("num_hidden_layers", "depth") if name in values), None)
    if depth is None:
        return
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple)}
    numbered = {name: value for name, value in lists.items() if name.endswith(("_indexes", "_only_layers"))}
    by_layer = {name: value for name, value in lists.items() if "layer" in name and len(value) == values[depth]}
    dense = values.get("first_k_dense_replace") or 0
    kinds = [
        (layer < dense, *(layer in each for each in numbered.values()), *(each[layer] for each in by_layer.values()))
        for layer in range(values[depth])
    ]
    # Two at least: what the last layer does to a token reaches no other token.
    kept = sorted({*map(kinds.index, kinds), min(1, len(kinds) - 1)})
    values[depth] = len(kept)
    values |= {name: [each[layer] for layer in kept] for name, each in by_layer.items()}
    values |= {name: [new for new, old in enumerate(kept) if old in each] for name, each in numbered.items()}
    if dense:
        values["first_k_dense_replace"] = sum(layer < dense for layer in kept)
