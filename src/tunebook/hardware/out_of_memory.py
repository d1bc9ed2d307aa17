"""What a job says when a device runs out of memory."""

from collections.abc import Callable
from contextlib import suppress

import torch

USUAL_ADVICE = "Try --recompute, or smaller micro-batches or evaluation batches."

_advisers: list[Callable[[], str | None]] = []


def advise_when_out_of_memory(adviser: Callable[[], str | None] | None) -> None:
    """It is called on the rank that has failed, alone."""
    _advisers[:] = [adviser] if adviser else []


def is_out_of_memory(error: BaseException) -> bool:
    """torch_npu and some of CUDA's libraries raise plain errors."""
    return isinstance(error, torch.OutOfMemoryError) or (type(error) is RuntimeError and " out of memory" in str(error))


def explain(error: BaseException) -> str:
    advice = None
    with suppress(OSError):
        advice = _advisers[0]() if _advisers else None
    # The rest of torch's message is about its allocator's settings.
    return f"{'. '.join(str(error).split('. ')[:3]).rstrip('.')}.\n{advice or USUAL_ADVICE}"
