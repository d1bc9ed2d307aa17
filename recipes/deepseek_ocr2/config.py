"""This recipe's settings, on top of the common ones."""

from dataclasses import dataclass
from typing import Annotated, Literal

from tunebook import COMMON, Affects, InputError, PageConfig, UsedBy

FREEZING = UsedBy("train", "plan")
READING = UsedBy("train", "eval", "predict", "check", "plan")


@dataclass(frozen=True)
class Config(PageConfig):
    USUAL_CHECKPOINTS = ("deepseek-ai/DeepSeek-OCR-2", "deepseek-community/DeepSeek-OCR-2")
    MODEL_TYPES = ("deepseek_ocr2", "deepseek_vl_v2")  # transformers' layout, and the published one
    LORA_LR = 2e-4

    freeze_tokenizer: Annotated[bool, FREEZING, Affects.WEIGHTS] = False
    """Freeze the SAM image encoder, which DeepSeek calls its vision tokenizer."""
    freeze_vis_encoder: Annotated[bool, FREEZING, Affects.WEIGHTS] = False
    """Freeze the Qwen2 encoder with its queries, the projector and the view separator."""
    freeze_decoder: Annotated[bool, FREEZING, Affects.WEIGHTS] = False
    """Freeze the token embedding and the decoder layers."""
    freeze_head: Annotated[bool, FREEZING, Affects.WEIGHTS] = False
    """Freeze the final norm and lm_head."""
    lora_rank: int = 0
    """Train LoRA adapters of this rank in the decoder, and nothing else unless --train-part names it; 0 for none."""

    lr: float = 5e-6
    """The peak learning rate (2e-4 for LoRA)."""
    router_aux_loss: Annotated[float, UsedBy("train"), Affects.WEIGHTS] = 0.0
    """The weight of DeepSeek's load-balancing loss. Their own training code uses 0.001."""
    attn_impl: Literal["eager", "sdpa"] = "sdpa"
    """The attention kernel. This model does not take flash attention."""
    log_tps: Annotated[bool, UsedBy("train")] = True
    """Accepted for MindSpeed-MM's command lines. Tokens per second are always logged."""

    prompt: Annotated[str, READING, Affects.INPUT, COMMON] = "plain"
    """For rows without their own: `plain`, `markdown`, or the text of a prompt."""
    augment: Annotated[bool, UsedBy("train"), Affects.WEIGHTS] = False
    """Give training images the faults of a scan at random: slight rotation, blur, noise and compression."""
    max_new_tokens: Annotated[int, READING] = 2048
    """The most tokens to generate for a page. Unless it is given, it rises to fit the longest reference."""
    export_format: Annotated[Literal["same", "transformers"], UsedBy("train", "export"), COMMON] = "same"
    """The layout of an exported model: the one that was loaded, or transformers' own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(0, "router_aux_loss")
        if self.router_aux_loss and self.reinforces:
            raise InputError("--objective grpo has no load-balancing loss, so it takes no --router-aux-loss")
        if self.augment and self.cache_vision:
            raise InputError("--augment changes the images in each epoch, so it cannot go with --cache-vision")
        if self.augment and self.objective == "dpo":
            raise InputError(
                "--augment changes the images that dpo's reference has scored. --objective simpo needs none"
            )
