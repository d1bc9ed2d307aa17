"""What `prepare` returns."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from tunebook.vlm.kernels.packing import is_packing


@dataclass(frozen=True)
class Loaded:
    model: PreTrainedModel
    dtype: torch.dtype
    lora: dict[str, Any] | None
    changed: set[str]  # the tensors that did not come from the base folder

    @property
    def padded(self) -> bool:
        """Whether the self-check has ruled packing out."""
        return not is_packing(self.model)
