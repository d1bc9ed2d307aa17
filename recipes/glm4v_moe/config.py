"""This recipe's settings, on top of the common ones."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from tunebook.core.config import LanguageConfig
from tunebook.core.errors import InputError


@dataclass(frozen=True)
class Config(LanguageConfig):
    USUAL_CHECKPOINTS = ("zai-org/GLM-4.5V",)
    INHERITED = ("thinking", "min_pixels", "max_pixels", "video_fps", "video_max_frames", "max_new_tokens")
    SCORES: ClassVar = {"loss": "min", "exact_match": "max"}

    freeze_vision_encoder: bool = True
    """Freeze the patch embedding, the position table, the vision blocks and their norms."""
    freeze_projector: bool = True
    """Freeze the downsampling and the merger."""
    freeze_text_decoder: bool = False
    """Freeze the token embedding, the decoder layers and lm_head. LoRA always does."""

    thinking: bool = True
    """Train and answer in the template's thinking mode. Off, prompts end in /nothink and reasoning is left out."""
    loss_type: Literal["token", "sample"] = "token"
    """Whether every supervised token weighs the same, or every sample."""
    router_aux_loss: float = 0.0
    """The weight of the routers' load-balancing loss."""

    min_pixels: int | None = None
    """Smaller images and frames are scaled up to this area (default: the processor's limit)."""
    max_pixels: int | None = None
    """Larger images and frames are scaled down to this area (default: the processor's limit)."""
    video_fps: float = 2.0
    """Frames taken per second of video."""
    video_max_frames: int = 64
    """The most frames of one video. Longer videos are sampled more thinly, over their whole length."""

    question: str | None = None
    """For `predict`: one question, instead of --data-path."""
    images: tuple[Path, ...] = ()
    """For `predict`: the pictures that --question is about."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "min_pixels", "max_pixels")
        self.require_at_least(0, "router_aux_loss")
        self.require_at_least(0.001, "video_fps")
        self.require_at_least(2, "video_max_frames")
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise InputError(f"--min-pixels {self.min_pixels} is above --max-pixels {self.max_pixels}")
