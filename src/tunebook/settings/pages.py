"""The settings of a recipe that reads pages."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from tunebook.settings.common import ImageSettings
from tunebook.settings.extraction import ExtractionConfig
from tunebook.settings.language import Attention
from tunebook.settings.marks import ANY_VERB, COMMON, READING, RUNNING, Affects, UsedBy

SCORING = UsedBy("train", "eval", "pairs")


@dataclass(frozen=True)
class PageConfig(ImageSettings, ExtractionConfig):
    GROUP = "pages", ANY_VERB, Affects(0)
    OWN_VERBS: ClassVar = {"pairs": "predict", "review": "predict"}
    RESULT_FILES = ("normalisation.json",)
    SCORES: ClassVar = {
        **dict.fromkeys(("loss", "cer", "wer", "median_cer", "edit_distance"), "min"),
        **dict.fromkeys(("exact_match", "teds", "field_f1"), "max"),
    }

    layout_as: Annotated[Literal["pages", "lines"], READING, Affects.INPUT, COMMON] = "pages"
    """PAGE XML, ALTO and PaddleOCR's detection labels give a sample for each page, or for each line cut from it."""
    dpi: Annotated[float, READING, Affects.INPUT] = 144.0
    """The resolution at which the pages of a PDF are drawn."""
    no_repeat_ngram_size: Annotated[int, RUNNING, Affects.ANSWERS] = 0
    """Do not repeat a recent run of this many tokens, such as 35, except for table cells; 0 for no ban."""
    retry_loops: Annotated[bool, RUNNING, Affects.ANSWERS] = True
    """Without such a ban: stop a page that loops, and read it again with one."""
    unicode_form: Annotated[Literal["NFC", "NFKC", "none"], SCORING, Affects.ANSWERS] = "NFC"
    """The Unicode normalisation of both texts before scoring."""
    fold_case: Annotated[bool, SCORING, Affects.ANSWERS] = False
    """Ignore case when scoring."""
    fold_whitespace: Annotated[bool, SCORING, Affects.ANSWERS] = False
    """Score any run of white space, line breaks included, as one space."""

    images: Annotated[tuple[Path, ...], UsedBy("predict", "check"), COMMON] = ()
    """PDFs, images or folders of them, instead of --data-path. Each gets a Markdown or JSON file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(0, "no_repeat_ngram_size")
        self.require_at_least(1, "dpi")

    @property
    def retry_ngram_size(self) -> int:
        """The ban with which a page that has looped is read again."""
        return 35


@dataclass(frozen=True)
class StockConfig(PageConfig):
    """What a recipe for a model with a chat template of its own has."""

    GROUP = PageConfig.GROUP

    prompt: Annotated[str | None, READING, Affects.INPUT, COMMON] = None
    """For images that come without a prompt or a question (default: one that asks for their text)."""
    system: Annotated[str | None, READING, Affects.INPUT, COMMON] = None
    """The system prompt of every row that has none of its own."""
    attn_impl: Attention = "sdpa"
    """The attention kernel. Not every model takes flash_attn."""
