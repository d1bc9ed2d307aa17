"""A row's own tests of an output, in the form of olmOCR-Bench (Poznanski et al., 2025)."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

from tunebook.core.errors import BadRow
from tunebook.data.rows import Row
from tunebook.documents.scores.cells import RELATIONS, Cell, tables_in
from tunebook.evaluation.edits import LONGEST_PREDICTION

CHECKS = "checks"
MOST_DIFFS, LONGEST_TEXT = 20, 2000
TEXTS = {"present": ["text"], "absent": ["text"], "order": ["before", "after"], "table": ["cell"], "math": ["math"]}
IN_PART = {"case_sensitive": bool, "first_n": int, "last_n": int}
OPTIONS: dict[str, dict[str, type]] = {"present": IN_PART, "absent": IN_PART, "table": dict.fromkeys(RELATIONS, str)}
NOTES = ("type", "pdf", "page", "id", "url", "checked")
PLAIN_MARKS = str.maketrans("‘’‚“”„–—‑‒−", "'''\"\"\"-----")
EMPHASIS = re.compile(r"\*+|(?<!\w)_+|_+(?!\w)|</?[bi]>")
LATEX_LAYOUT = re.compile(r"\\(?:left|right)(?![a-z])|\\[,;:! ]|[\s{}]")


def read_checks(given: Any) -> list[Row]:
    """Raises `BadRow` unless each can be applied as it is written. A table's cell holds them as JSON."""
    with suppress(ValueError, RecursionError):
        given = json.loads(given) if isinstance(given, str) and given else given
    if given and not (isinstance(given, list) and all(isinstance(check, dict) for check in given)):
        raise BadRow('its checks must be a list of objects, such as [{"type": "present", "text": "Total"}]')
    checks = [{key: value for key, value in check.items() if value is not None} for check in given or ()]
    for check in checks:
        if (kind := str(check.get("type"))) not in TEXTS:
            raise BadRow(f"one of its checks has the type {kind}, which is none of {', '.join(TEXTS)}")
        kinds = {"max_diffs": int, **dict.fromkeys(TEXTS[kind], str), **OPTIONS.get(kind, {})}
        for key in [*TEXTS[kind], *sorted(check.keys() - {*NOTES})]:
            if key not in kinds:
                raise BadRow(f"its {kind} check takes no {key}, only {', '.join(kinds)}")
            if not _is_valid(check.get(key), kinds[key]):
                wanted = {str: f"a text of 1 to {LONGEST_TEXT} characters", int: "a count", bool: "true or false"}
                raise BadRow(f"the {key} of its {kind} check must be {wanted[kinds[key]]}")
        if check.get("max_diffs", 0) > min(MOST_DIFFS, *(len(check[key]) - 1 for key in TEXTS[kind])):
            raise BadRow(f"a check's max_diffs must be at most {MOST_DIFFS}, and less than the length of its text")
        if check.get("checked") == "rejected":
            raise BadRow("one of its checks is marked as rejected. Remove that one")
    return checks


def _is_valid(value: Any, kind: type) -> bool:
    if kind is str:
        return isinstance(value, str) and 0 < len(value.strip()) <= LONGEST_TEXT
    return isinstance(value, kind) and int(value) >= 0  # type: ignore[call-overload]


def share_passed(output: str, row: Row, *, normalise: Callable[[str], str]) -> float | None:
    if not (checks := read_checks(row.get(CHECKS))):
        return None
    return sum(map(_Page(output, normalise).passes, checks)) / len(checks) if len(output) <= LONGEST_PREDICTION else 0.0


@dataclass
class _Page:
    output: str
    normalise: Callable[[str], str]

    def plain(self, text: str) -> str:
        return " ".join(EMPHASIS.sub("", self.normalise(text).replace("<br>", " ")).translate(PLAIN_MARKS).split())

    @cached_property
    def text(self) -> str:
        return self.plain(self.output)

    @cached_property
    def tables(self) -> list[list[Cell]]:
        return [[cell._replace(text=self.plain(cell.text)) for cell in table] for table in tables_in(self.output)]

    def passes(self, check: Row) -> bool:
        kind, diffs = check["type"], check.get("max_diffs", 0)
        if kind == "table":
            return any(self._has_cell(table, check, diffs) for table in self.tables)
        if kind == "math":
            formula, page = (LATEX_LAYOUT.sub("", self.normalise(each)) for each in (check["math"], self.output))
            return bool(_places(formula, page, diffs))
        if kind == "order":
            before, after = (_places(self.plain(check[key]), self.text, diffs) for key in TEXTS[kind])
            return bool(before and after) and min(before) < max(after)
        fold = str if check.get("case_sensitive", True) else str.casefold
        is_there = any(_places(fold(self.plain(check["text"])), fold(part), diffs) for part in self._parts(check))
        return is_there == (kind == "present")

    def _parts(self, check: Row) -> list[str]:
        first, last = check.get("first_n"), check.get("last_n")
        return [self.text[:first]] * bool(first) + [self.text[-(last or 0) :]] * bool(last) or [self.text]

    def _has_cell(self, table: list[Cell], check: Row, diffs: int) -> bool:
        def saying(text: str) -> list[Cell]:
            wanted = self.plain(text)
            return [cell for cell in table if Levenshtein.distance(cell.text, wanted, score_cutoff=diffs) <= diffs]

        others = {relation: saying(check[relation]) for relation in RELATIONS if relation in check}
        return any(
            all(any(RELATIONS[relation](cell, other) for other in others[relation]) for relation in others)
            for cell in saying(check["cell"])
        )


def _places(wanted: str, text: str, diffs: int) -> list[int]:
    """Where it first and last starts. Failing that, where it does with at most so many edits."""
    if wanted in text:
        return [text.index(wanted), text.rindex(wanted)]
    return [*_near(wanted, text, diffs)][:1] if diffs and text else []


def _near(wanted: str, text: str, diffs: int) -> Iterator[int]:
    """rapidfuzz finds the best stretch of the same length, whose ends an insertion or a deletion has moved."""
    found = fuzz.partial_ratio_alignment(wanted, text)
    assert found
    ends = (range(max(0, end - diffs), end + diffs + 1) for end in (found.dest_start, found.dest_end))
    for start, end in product(*ends):
        if Levenshtein.distance(wanted, text[start:end], score_cutoff=diffs) <= diffs:
            yield start
