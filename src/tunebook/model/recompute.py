"""Activation checkpointing."""

from transformers import PreTrainedModel


def enable_recompute(model: PreTrainedModel) -> None:
    """Recomputes each block in the backward pass."""
    # The reentrant kind silently gives no gradient to a block whose inputs are all frozen.
    model.activation_checkpointing_enable({"use_reentrant": False})
    # transformers also makes the inputs require gradients, which sends a backward pass through frozen vision encoders.
    model.disable_input_require_grads()
