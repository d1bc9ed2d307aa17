"""This recipe's settings, on top of the common ones."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from tunebook import COMMON, Affects, ImageSettings, InputError, PreferenceConfig, UsedBy

FREEZING = UsedBy("train", "plan")
SCORING = UsedBy("train", "eval", "pairs")
READING = UsedBy("train", "eval", "predict", "check", "plan")
GENERATING = UsedBy("train", "eval", "predict")


@dataclass(frozen=True)
class Config(ImageSettings, PreferenceConfig):
    USUAL_CHECKPOINTS = ("deepseek-ai/DeepSeek-OCR-2", "deepseek-community/DeepSeek-OCR-2")
    MODEL_TYPES = ("deepseek_ocr2", "deepseek_vl_v2")  # transformers' layout, and the published one
    OWN_VERBS: ClassVar = {"pairs": "predict"}
    LORA_LR = 2e-4
    RESULT_FILES = ("normalisation.json",)
    SCORES: ClassVar = {
        **dict.fromkeys(("loss", "cer", "wer", "median_cer", "edit_distance"), "min"),
        **dict.fromkeys(("exact_match", "teds", "field_f1"), "max"),
    }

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

    layout_as: Annotated[Literal["pages", "lines"], READING, Affects.INPUT, COMMON] = "pages"
    """PAGE XML, ALTO and PaddleOCR's detection labels give a sample for each page, or for each line cut from it."""
    prompt: Annotated[str, READING, Affects.INPUT, COMMON] = "plain"
    """For rows without their own: `plain`, `markdown`, or the text of a prompt."""
    dpi: Annotated[float, READING, Affects.INPUT] = 144.0
    """The resolution at which the pages of a PDF are drawn."""
    augment: Annotated[bool, UsedBy("train"), Affects.WEIGHTS] = False
    """Give training images the faults of a scan at random: slight rotation, blur, noise and compression."""
    max_new_tokens: Annotated[int, READING] = 2048
    """The most tokens to generate for a page. Unless it is given, it rises to fit the longest reference."""
    no_repeat_ngram_size: Annotated[int, GENERATING, Affects.ANSWERS] = 0
    """Never generate a run of this many tokens twice (DeepSeek's inference uses about 35); 0 for no ban."""
    retry_loops: Annotated[bool, GENERATING, Affects.ANSWERS] = True
    """Without such a ban: stop a page that loops, and read it again with one."""
    unicode_form: Annotated[Literal["NFC", "NFKC", "none"], SCORING, Affects.ANSWERS] = "NFC"
    """The Unicode normalisation of both texts before scoring."""
    fold_case: Annotated[bool, SCORING, Affects.ANSWERS] = False
    """Ignore case when scoring."""
    fold_whitespace: Annotated[bool, SCORING, Affects.ANSWERS] = False
    """Score any run of white space, line breaks included, as one space."""

    images: Annotated[tuple[Path, ...], UsedBy("predict", "check"), COMMON] = ()
    """PDFs, images or folders of them, instead of --data-path. Each gets a Markdown file."""
    export_format: Annotated[Literal["same", "transformers"], UsedBy("train", "export"), COMMON] = "same"
    """The layout of an exported model: the one that was loaded, or transformers' own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(0, "no_repeat_ngram_size", "router_aux_loss")
        self.require_at_least(1, "dpi")
        if self.augment and self.cache_vision:
            raise InputError("--augment changes the images in each epoch, so it cannot go with --cache-vision")
        if self.augment and self.objective == "dpo":
            raise InputError(
                "--augment changes the images that dpo's reference has scored. --objective simpo needs none"
            )
