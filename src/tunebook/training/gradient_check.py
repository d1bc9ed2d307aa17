"""Catches weights that are meant to train and cannot, before a run is spent on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from tunebook.core.errors import RunError, first_few, log


@contextmanager
def expect_gradients(model: nn.Module, blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Wraps a forward and backward pass. A block that ran and has trainable weights must get some gradient.

    A gradient of zero counts, and a block that did not run is not judged. With no blocks, the model is one.
    """
    ran: set[nn.Module] = set()
    hooks = [block.register_forward_pre_hook(lambda module, _: ran.add(module)) for block in blocks or [model]]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()

    cut_off = []
    for name, block in model.named_modules():
        weights = [weight for weight in block.parameters() if weight.requires_grad] if block in ran else []
        if weights and all(weight.grad is None for weight in weights):
            cut_off.append(name or "the model")
    if cut_off:
        raise RunError(
            f"{first_few(cut_off)} ran with trainable weights but got no gradient. Look for a detach, a no_grad "
            "or reentrant recomputation between there and the loss"
        )


def report_zero_gradient(loss: float) -> None:
    """For a first step whose gradients are all zero. That is sound only where the loss is already at its minimum."""
    if loss == 0:
        log.warning("the first step's loss and gradients are all zero. If that goes on, nothing is learned")
        return
    raise RunError(
        f"the loss is {loss:.4g}, but every gradient is zero, so nothing would be learned. Look for a saturated "
        "function, a weight of zero or a frozen layer of zeros between the trainable weights and the loss"
    )
