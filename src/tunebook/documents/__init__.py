"""For a recipe that reads documents: ground-truth formats, page scores and Markdown output."""

from tunebook.documents.cuts import Cut
from tunebook.documents.doctags import require_docling, split_doctags
from tunebook.documents.formats.donut import take_donut
from tunebook.documents.layout import FINDINGS, Findings, ReadingOptions
from tunebook.documents.markdown_files import MarkdownFiles
from tunebook.documents.opening import Documents
from tunebook.documents.scores.loops import LONGEST_LOOP_UNIT, LOOP_REPEATS, loop_ends, loops
from tunebook.documents.scores.pages import (
    Normalisation,
    compare_page,
    page_measures,
    page_scores,
    require_scorable_page,
)

__all__ = [
    "Cut", "take_donut", "FINDINGS", "Findings", "ReadingOptions", "MarkdownFiles", "Documents", "LONGEST_LOOP_UNIT",
    "LOOP_REPEATS", "Normalisation", "compare_page", "loop_ends", "loops", "page_measures", "page_scores",
    "require_scorable_page", "require_docling", "split_doctags",
]  # fmt: skip
