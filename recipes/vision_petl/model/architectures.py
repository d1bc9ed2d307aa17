"""Where each vision transformer keeps its parts. One with a row here takes every method."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    body: str  # the transformer, below the classifier. The other names are below it
    blocks: str  # each has an `mlp`, and an attention with `q_proj` and `v_proj`
    attention: str = "attention"
    final_norm: str | None = "layernorm"  # None if the head reads no class token
    unread: tuple[str, ...] = ()  # modules that have no effect on the logits


ARCHITECTURES = {
    "vit": Architecture("vit", "layers"),
    "dinov2": Architecture("dinov2", "encoder.layer"),
    "dinov2_with_registers": Architecture("dinov2_with_registers", "encoder.layer"),
    "dinov3_vit": Architecture("", "model.layer", final_norm="norm"),
    "clip": Architecture("vision_model", "encoder.layers", "self_attn", None, unread=("post_layernorm",)),
    "siglip": Architecture("vision_model", "encoder.layers", "self_attn", None, unread=("head",)),
}
# What other models call the projections of queries and values, alone or fused with the keys'.
QUERIES_AND_VALUES = (
    *("q_proj", "v_proj", "query", "value", "q", "v", "projection_query", "projection_value"),
    *("qkv", "kv", "qkv_proj", "queries_keys_values", "queries", "keys_values"),
)
