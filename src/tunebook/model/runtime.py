"""All that tunebook notes on a model about how it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from tunebook.model.masters import Masters


@dataclass
class Runtime:
    masters: Masters | None = None  # on one device, in mixed precision
    gathered_for_evaluation: Sequence[Any] = ()  # FSDP2 units that stay gathered from one forward pass to the next
    context: Any = None  # with --cp-size: the `Context` of the ranks that share each row
    encodes_samples_singly: bool = False  # on the model below the head, for the vision cache


def runtime_of(model: nn.Module) -> Runtime:
    return vars(model).setdefault("tunebook_runtime", Runtime())
