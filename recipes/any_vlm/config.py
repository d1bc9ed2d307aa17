"""This recipe's settings, on top of the common ones."""

from dataclasses import dataclass
from typing import Annotated

from tunebook import Affects, StockConfig, UsedBy

FREEZING = UsedBy("train", "plan")


@dataclass(frozen=True)
class Config(StockConfig):
    USUAL_CHECKPOINTS = ("ibm-granite/granite-docling-258M", "zai-org/GLM-OCR")
    LORA_LR = 5e-4

    freeze_vision_encoder: Annotated[bool, FREEZING, Affects.WEIGHTS] = True
    """Freeze the vision encoder, without the projector."""
    freeze_projector: Annotated[bool, FREEZING, Affects.WEIGHTS] = True
    """Freeze what lies between the vision encoder and the decoder."""
    freeze_text_decoder: Annotated[bool, FREEZING, Affects.WEIGHTS] = False
    """Freeze the token embedding, the decoder layers and the head. LoRA always does."""
    lr: float = 1e-5
    """The peak learning rate (5e-4 for LoRA)."""
    seq_length: int = 8192
    micro_batch_tokens: int | None = 4096
    max_new_tokens: int = 4096
    """The most tokens to generate. Unless it is given, training sets it to fit the references, from 1024 up."""
