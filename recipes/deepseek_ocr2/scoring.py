"""Character and word error rates, and spotting output that loops."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

# A loop is one stretch of text repeated back to back.
LOOP_REPEATS, LOOP_CHARACTERS, LONGEST_LOOP_UNIT = 5, 60, 400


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


def compare(prediction: str, reference: str, normalise: Normalisation) -> dict[str, Any]:
    """Characters are code points, and words are what white space separates. An empty reference counts as length 1."""
    prediction, reference = normalise(prediction), normalise(reference)
    errors = Levenshtein.distance(reference, prediction)
    return {
        "cer": 100 * errors / max(1, len(reference)),
        "character_errors": errors,
        "characters": len(reference),
        "word_errors": Levenshtein.distance(reference.split(), prediction.split()),
        "words": len(reference.split()),
    }


def loops(prediction: str, reference: str = "") -> bool:
    """A repetition that the reference has too, such as a ruled line, is no loop."""
    codes = np.frombuffer(prediction.encode("utf-32-le"), dtype=np.uint32)
    for unit in range(1, min(LONGEST_LOOP_UNIT, len(codes) // LOOP_REPEATS) + 1):
        breaks = np.flatnonzero(np.concatenate([[True], codes[unit:] != codes[:-unit], [True]]))
        lengths = np.diff(breaks) - 1 + unit
        for run in np.flatnonzero(lengths >= max(LOOP_CHARACTERS, LOOP_REPEATS * unit)):
            if prediction[breaks[run] : breaks[run] + lengths[run]] not in reference:
                return True
    return False


def summarise(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Corpus rates divide all errors by all reference characters or words, so they can exceed 100."""

    def total(key: str) -> int:
        return sum(row[key] for row in rows)

    return {
        "cer": 100 * total("character_errors") / max(1, total("characters")),
        "wer": 100 * total("word_errors") / max(1, total("words")),
        "median_cer": median(row["cer"] for row in rows),
        "exact_match": 100 * sum(not row["character_errors"] for row in rows) / len(rows),
        "loop_rate": 100 * sum(row["loops"] or row["reached_cap"] for row in rows) / len(rows),
        "cap_rate": 100 * total("reached_cap") / len(rows),
        "samples": len(rows),
    }
