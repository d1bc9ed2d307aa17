"""This recipe's settings, on top of the common ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from tunebook import COMMON, FROM_DATA, Affects, ExtractionConfig, ImageSettings, InputError, UsedBy

FREEZING = UsedBy("train", "plan")
READING = UsedBy("train", "eval", "predict", "check", "plan")


@dataclass(frozen=True)
class Config(ImageSettings, ExtractionConfig):
    USUAL_CHECKPOINTS = ("zai-org/GLM-4.5V", "zai-org/GLM-4.6V-Flash")
    MODEL_TYPES = ("glm4v_moe", "glm4v")
    SCORES: ClassVar = {"loss": "min", "exact_match": "max", "iou": "max"}
    OWN_VERBS: ClassVar = {"chat": "predict", "pairs": "predict", "review": "predict"}

    tiny_model: Literal["moe", "dense"] = "moe"
    """What `--load tiny` stands for: GLM-4.5V's architecture, or GLM-4.6V-Flash's."""

    freeze_vision_encoder: Annotated[bool, FREEZING, Affects.WEIGHTS] = True
    """Freeze the patch embedding, the position table, the vision blocks and their norms."""
    freeze_projector: Annotated[bool, FREEZING, Affects.WEIGHTS] = True
    """Freeze the downsampling and the merger."""
    freeze_text_decoder: Annotated[bool, FREEZING, Affects.WEIGHTS] = False
    """Freeze the token embedding, the decoder layers and lm_head. LoRA always does."""

    thinking: Annotated[bool | None, READING, Affects.INPUT, COMMON, FROM_DATA] = None
    """The template's thinking mode. Off, reasoning is left out (default: on for rows with reasoning; as trained)."""
    earlier_reasoning: Annotated[bool, UsedBy("train", "check", "plan"), Affects.WEIGHTS] = True
    """Learn the reasoning of a row's earlier turns too, each in a sample of its own. The template hides it later."""
    system: Annotated[str | None, READING, Affects.INPUT, COMMON] = None
    """The system prompt of every row that has none of its own."""
    prompt: Annotated[str, READING, Affects.INPUT] = "Extract the fields of this document as JSON."
    """The question for a row that has only an image and its fields, and under a schema for each of --images."""
    lr: float = 1e-5
    """The peak learning rate (1e-4 for LoRA)."""
    loss_type: Annotated[Literal["token", "sample"], UsedBy("train"), Affects.WEIGHTS] = "token"
    """Whether every supervised token weighs the same, or every sample. Preference pairs always weigh the same."""
    router_aux_loss: Annotated[float, UsedBy("train"), Affects.WEIGHTS] = 0.0
    """The weight of the routers' load-balancing loss."""
    router_bias_rate: Annotated[float, UsedBy("train"), Affects.WEIGHTS] = 0.0
    """After each step, move each expert's routing bias this far towards an even load. Pretraining used 0.001."""

    min_pixels: Annotated[int | None, READING, Affects.INPUT] = None
    """Smaller images and frames are scaled up to this area (default: the processor's limit)."""
    max_pixels: Annotated[int | None, READING, Affects.INPUT, COMMON, FROM_DATA] = None
    """Larger images and frames are scaled down to this area (default: the model's limit, or what --seq-length fits)."""
    dpi: Annotated[float, READING, Affects.INPUT] = 144.0
    """The resolution at which the pages of a PDF are drawn, before those limits."""
    video_fps: Annotated[float, READING, Affects.INPUT] = 2.0
    """Frames taken per second of video."""
    video_max_frames: Annotated[int, READING, Affects.INPUT] = 64
    """The most frames of one video. Longer videos are sampled more thinly, over their whole length."""
    video_max_tokens: Annotated[int | None, READING, Affects.INPUT, FROM_DATA] = None
    """The most tokens for all frames of one video (default: the model's limit, or what --seq-length fits)."""

    max_new_tokens: Annotated[int, READING] = 512
    fold_case: Annotated[bool, UsedBy("train", "eval", "pairs"), Affects.SCORES] = False
    """Ignore upper and lower case in exact_match."""

    question: Annotated[str | None, UsedBy("predict", "check"), COMMON] = None
    """One question, instead of --data-path. In `chat`, the first."""
    images: Annotated[tuple[Path, ...], UsedBy("predict", "check"), COMMON] = ()
    """The images that --question is about. A PDF stands for its pages, and a.pdf#page=2 for one.

    Under a schema, and in `review`: whole files and folders, each of whose pages is asked alone.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "min_pixels", "max_pixels", "dpi", "video_max_tokens")
        self.require_at_least(0, "router_aux_loss", "router_bias_rate")
        self.require_at_least(0.001, "video_fps")
        self.require_at_least(2, "video_max_frames")
        if self.reinforces and (self.router_aux_loss or self.router_bias_rate or self.loss_type != "token"):
            raise InputError("--objective grpo takes no --router-aux-loss, --router-bias-rate or --loss-type")
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise InputError(f"--min-pixels {self.min_pixels} is above --max-pixels {self.max_pixels}")

    @classmethod
    def before_recording(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().before_recording(stored) | {"earlier_reasoning": False}
