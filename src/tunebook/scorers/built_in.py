"""The scorers that have a name. Each gives a number from 0 to 1, or None for a row that it does not apply to."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import partial

from tunebook.data.rows import Row
from tunebook.documents.scores.json_fields import count_fields
from tunebook.documents.scores.tables import is_table, teds
from tunebook.evaluation.boxes import mean_iou
from tunebook.evaluation.edits import count_edits, edit_share
from tunebook.scorers.answer import Answer
from tunebook.scorers.checks import share_passed

Scorer = Callable[[Answer, Row], float | None]

FOUR_NUMBERS = re.compile(r"[\[(]" + ",".join([r"\s*(\d+(?:\.\d+)?)\s*"] * 4) + r"[\])]")
UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # kana and Chinese characters, each of which counts as a word
ANLS_THRESHOLD, RIGHT_IOU = 0.5, 0.75


def boxes_in(text: str) -> list[list[float]]:
    """Any four numbers in brackets."""
    return [[*map(float, box)] for box in FOUR_NUMBERS.findall(text)]


def anls(output: str, reference: str) -> float:
    """DocVQA's (Biten et al., 2019)."""
    said, wanted = (" ".join(text.lower().split()) for text in (output, reference))
    distance = count_edits(said, wanted) / max(len(said), len(wanted), 1)
    return 1 - distance if distance < ANLS_THRESHOLD else 0.0


def token_f1(output: str, reference: str) -> float:
    said, wanted = _words(output), _words(reference)
    return 2 * (said & wanted).total() / (said.total() + wanted.total()) if said or wanted else 1.0


def _words(text: str) -> Counter[str]:
    kept = "".join(each for each in text.casefold() if not unicodedata.category(each).startswith("P"))
    return Counter(re.findall(f"[{UNSPACED}]|[^\\s{UNSPACED}]+", kept))


def field_f1(output: str, reference: str) -> float | None:
    if not (counts := count_fields(output, reference)):
        return None
    matched, predicted, expected = counts
    # Any text has no fields, but only JSON is right where there are none.
    return 2 * matched / (predicted + expected) if predicted + expected else float(bool(count_fields("", output)))


def _fields(output: Answer, reference: Answer) -> float | None:
    return field_f1(output if output.stopped else "", reference)


def _iou(output: Answer, reference: Answer) -> float | None:
    return mean_iou(output.boxes, reference.boxes) if reference.boxes else None


def built_in(normalise: Callable[[str], str]) -> dict[str, Scorer]:
    """`normalise` is what has been applied to the answers."""

    def against_reference(compare: Callable[[Answer, Answer], float | None]) -> Scorer:
        return lambda output, row: None if row["reference"] is None else compare(output, row["reference"])

    return {
        "exact": against_reference(lambda output, reference: float(output == reference and output.stopped)),
        "edit": against_reference(lambda output, reference: 1 - edit_share(output, reference)),
        "anls": against_reference(anls),
        "token_f1": against_reference(token_f1),
        "teds": against_reference(teds),
        "fields": against_reference(_fields),
        "iou": against_reference(_iou),
        "stops": lambda output, _: float(output.stopped),
        "checks": partial(share_passed, normalise=normalise),
    }


def mismatch(output: str, reference: str) -> float:
    """From 0 for a right output to 1, by the scorer that suits the reference: `iou`, `fields`, `teds` or `edit`."""
    # Any four numbers could be a plain answer, so the reference must be a list of boxes, or name them so.
    if re.match(r"\[\[|[\[{].*box", reference, re.DOTALL) and (expected := boxes_in(reference)):
        overlap = mean_iou(boxes_in(output), expected)
        labels = field_f1(*(FOUR_NUMBERS.sub("null", text) for text in (output, reference)))
        return max(0.0 if overlap >= RIGHT_IOU else 1 - overlap, 0.0 if labels is None else 1 - labels)
    score = teds(output, reference) if is_table(reference) else field_f1(output, reference)
    return edit_share(output, reference) if score is None else 1 - score
