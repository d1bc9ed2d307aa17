"""ViT's head reads only the class token, so its last block need not work on the others."""

from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.vit.modeling_vit import ViTAttention, eager_attention_forward

from .backbone import Backbone


def skip_unread_tokens(backbone: Backbone) -> None:
    """The backbone then returns the class token alone. Other architectures are left as they are."""
    if backbone.model.config.model_type != "vit":
        return
    last = backbone.blocks[-1]
    last.attention.__class__ = _ClassTokenAttention
    # The block's residual sums broadcast the one token over the rest, which the final norm then drops.
    for norm in (last.layernorm_after, backbone.final_norm):
        norm.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, :1],))


class _ClassTokenAttention(ViTAttention):
    def forward(self, tokens: torch.Tensor, mask: torch.Tensor | None = None, **kwargs: Any) -> tuple[Any, Any]:
        projected = self.q_proj(tokens[:, :1]), self.k_proj(tokens), self.v_proj(tokens)
        query, key, value = (states.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for states in projected)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        dropout = self.attention_dropout if self.training else 0.0
        output, weights = attend(self, query, key, value, mask, dropout=dropout, scaling=self.scaling, **kwargs)
        return self.o_proj(output.flatten(2)), weights
