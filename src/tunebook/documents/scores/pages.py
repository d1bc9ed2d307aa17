"""A page's scores and those of a data set."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunebook.documents.scores.json_fields import count_fields
from tunebook.documents.scores.tables import require_scorable_tables, teds
from tunebook.evaluation.edits import LONGEST_PREDICTION, count_edits, edit_share, require_scorable_text
from tunebook.evaluation.measures import Measure


@dataclass(frozen=True)
class Normalisation:
    """Applied to both texts. Line endings always become \\n, and white space at the two ends never counts."""

    unicode_form: Any = "NFC"
    fold_case: bool = False
    fold_whitespace: bool = False

    def __call__(self, text: str) -> str:
        text = self._compose(text.replace("\r\n", "\n"))
        if self.fold_case:
            text = self._compose(text.casefold())
        return " ".join(text.split()) if self.fold_whitespace else text.strip()

    def _compose(self, text: str) -> str:
        return text if self.unicode_form == "none" else unicodedata.normalize(self.unicode_form, text)

    def __str__(self) -> str:
        case, space = ("folded" if folds else "kept" for folds in (self.fold_case, self.fold_whitespace))
        return f"Unicode form {self.unicode_form}, case {case}, inner white space {space}"


def require_scorable_page(reference: str, normalise: Normalisation, without_markup: Callable[[str], str] = str) -> None:
    """For a reader of evaluation rows: raises `BadRow` if the text or its tables are too large to score."""
    require_scorable_text(reference := normalise(reference))
    require_scorable_tables(without_markup(reference))


def compare_page(
    prediction: str, reference: str, normalise: Normalisation, without_markup: Callable[[str], str] = str
) -> dict[str, Any]:
    """Characters are code points, and words are what white space separates. An empty reference counts as length 1.

    The edit distance, the tables and the fields are those of the texts `without_markup` of the model's own.
    Nothing counts as right in a prediction that is too long to compare.
    """
    prediction, reference = normalise(prediction), normalise(reference)
    require_scorable_text(reference)
    is_too_long = len(prediction) > LONGEST_PREDICTION
    words, true_words = prediction.split(), reference.split()
    errors = count_edits(prediction, reference)
    written, wanted = prediction if is_too_long else without_markup(prediction), without_markup(reference)
    tables, fields = teds(written, wanted), count_fields(written, wanted)
    return {
        "cer": 100 * errors / max(1, len(reference)),
        "character_errors": errors,
        "characters": len(reference),
        "word_errors": max(len(words), len(true_words)) if is_too_long else count_edits(words, true_words),
        "words": len(true_words),
        "edit_distance": 100 * edit_share(written, wanted),
        **({} if tables is None else {"teds": 100 * tables}),
        **({"fields": dict(zip(("matched", "predicted", "reference"), fields, strict=True))} if fields else {}),
    }


def page_measures(rows: Sequence[Mapping[str, Any]]) -> dict[str, Measure]:
    """Corpus rates divide all errors by all reference characters or words, so they can exceed 100."""

    def corpus_rate(errors: str, size: str) -> Measure:
        sizes = [row[size] for row in rows]
        sizes[0] += not any(sizes)
        return Measure([100 * row[errors] for row in rows], sizes, lower_is_better=True)

    found = {
        "cer": corpus_rate("character_errors", "characters"),
        "wer": corpus_rate("word_errors", "words"),
        "median_cer": Measure.of_field(rows, "cer", lower_is_better=True, median=True),
        "edit_distance": Measure.of_field(rows, "edit_distance", lower_is_better=True),
        "exact_match": Measure([100 * (not row["character_errors"]) for row in rows]),
    }
    if any("teds" in row for row in rows):
        found["teds"] = Measure.of_field(rows, "teds")
    fields = [Counter(row.get("fields", {})) for row in rows]
    if any(sizes := [own["predicted"] + own["reference"] for own in fields]):
        found["field_f1"] = Measure([200 * own["matched"] for own in fields], sizes)
    found["loop_rate"] = Measure([100 * (row["loops"] or row["reached_cap"]) for row in rows], lower_is_better=True)
    return found


def page_scores(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    return {name: measure.score() for name, measure in page_measures(rows).items()} | {
        "true_loop_rate": 100 * sum(row["loops"] for row in rows) / len(rows),
        "cap_only_rate": 100 * sum(row["reached_cap"] and not row["loops"] for row in rows) / len(rows),
        "cap_rate": 100 * sum(row["reached_cap"] for row in rows) / len(rows),
        "samples": len(rows),
    }
