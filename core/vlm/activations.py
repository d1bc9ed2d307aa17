"""Estimates of what autograd keeps for the backward pass, with an attention kernel that stores no T x T matrix."""

from typing import Any

import torch
from torch import nn

from tunebook.core.model.wrappers import language_backbone
from tunebook.core.vlm.expert_parallel import expert_modules
from tunebook.core.vlm.loss import LOGITS_PER_CHUNK

FP32_BYTES = 4


def block_bytes(width: int, attention_width: int, mlp_width: int, dtype: torch.dtype) -> int:
    """Per token of a block with two norms and a gated MLP. `attention_width` sums queries, keys, values and output."""
    norms = 2 * width * (FP32_BYTES + 2 * dtype.itemsize)
    return norms + (attention_width + 4 * mlp_width) * dtype.itemsize


def stack_bytes(blocks: list[int], width: int, dtype: torch.dtype, *, recompute: bool, has_graph: bool = True) -> int:
    """Per token of a stack of such blocks. Without a graph only part of one block is alive at a time."""
    if not has_graph:
        return max(blocks) // 2
    return len(blocks) * width * dtype.itemsize + max(blocks) if recompute else sum(blocks)


def trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def decoder_activation_bytes(model: Any, tokens: int, dtype: torch.dtype, *, recompute: bool) -> int:
    """The text layers and the loss, if every token is supervised."""
    backbone: Any = language_backbone(model)
    config, head = backbone.config, model.get_output_embeddings()
    width = config.hidden_size
    head_width = getattr(config, "head_dim", None) or width // config.num_attention_heads
    # The output is kept twice: by segment, and joined.
    attention = head_width * (3 * config.num_attention_heads + 2 * config.num_key_value_heads)

    blocks, expert_updates = [], []
    for layer in backbone.layers:
        linears = [module for name, module in layer.mlp.named_modules() if name.endswith("down_proj")]
        size = block_bytes(width, attention, sum(linear.in_features for linear in linears), dtype)
        for experts in expert_modules(layer):
            # Each chosen expert's input, its four inner tensors and its output; and the router's input in fp32.
            inner = experts.down_proj.shape[2]
            size += config.num_experts_per_tok * (2 * width + 4 * inner) * dtype.itemsize + width * FP32_BYTES
            if experts is not layer.mlp.experts:  # LoRA adds its update to a copy of the weights
                expert_updates.append(sum(weight.numel() for weight in experts.parameters()) * dtype.itemsize)
        blocks.append(size)

    # Logits and log-probabilities; in half precision, each is also converted to the other's dtype.
    logit_bytes = (dtype.itemsize + FP32_BYTES) * (1 if dtype == torch.float32 else 2)
    logits = min(tokens * head.out_features, LOGITS_PER_CHUNK) * logit_bytes
    final_norm = tokens * 3 * width * FP32_BYTES
    largest_block, largest_update = tokens * max(blocks), max(expert_updates, default=0)
    # The peak is in the loss, or in a block's backward pass, with its gradients.
    gradients = largest_block // 4 + largest_update
    if recompute:
        block_inputs = tokens * len(blocks) * width * dtype.itemsize
        return int(block_inputs + max(final_norm + logits, largest_block + largest_update + gradients))
    return int(tokens * sum(blocks) + sum(expert_updates) + max(final_norm + logits, gradients))
