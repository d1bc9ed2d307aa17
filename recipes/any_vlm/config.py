"""This recipe's settings, on top of the common ones."""

from dataclasses import dataclass
from typing import Annotated

from tunebook import COMMON, FROM_DATA, Affects, StockConfig, UsedBy

FREEZING = UsedBy("train", "plan")


@dataclass(frozen=True)
class Config(StockConfig):
    USUAL_CHECKPOINTS = ("ibm-granite/granite-docling-258M", "zai-org/GLM-OCR")

    freeze_vision_encoder: Annotated[bool, FREEZING, Affects.WEIGHTS] = True
    """Freeze the vision encoder, without the projector."""
    freeze_projector: Annotated[bool, FREEZING, Affects.WEIGHTS] = True
    """Freeze what lies between the vision encoder and the decoder."""
    freeze_text_decoder: Annotated[bool, FREEZING, Affects.WEIGHTS] = False
    """Freeze the token embedding, the decoder layers and the head. LoRA always does."""
    lr: Annotated[float, COMMON, FROM_DATA] = 1e-5
    """The peak learning rate. For LoRA the default is 0.8 over the decoder's width, and at most 1.5e-3."""
    seq_length: int = 8192
    micro_batch_tokens: int | None = 4096
    max_new_tokens: int = 4096
    """The most tokens to generate. Unless it is given, training sets it to twice the longest reference."""

    @property
    def retry_ngram_size(self) -> int:
        """A page's ban would let a loop fill most of a short answer."""
        return min(super().retry_ngram_size, max(3, self.max_new_tokens // 20))
