"""Labels as people write them, and the classes that they stand for."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from tunebook import BadRow, first_few, log
from tunebook.data import Fields, as_text

from ..config import Config

LABEL_COLUMNS = ("label", "class", "category", "target", "labels", "class_name", "label_name")
# What spreadsheets, pandas and databases write for a value that they lack. "none" is a common class.
NO_VALUE = re.compile(r"#(N/A|NV|(REF|VALUE|DIV/0|NUM|NULL)!|NAME\?)|N/A|n/a|<NA>|NaN|nan|NULL|null|\\N")
WRITTEN_LIST = re.compile(r"""\[\s*(['"].*['"]|\d+(,?\s*\d+)*)\s*\]""")
ONE_LABEL = "For several labels to an image, add --multi-label"
MARKS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
JOINING = re.compile(r"\s*[;|,]\s*")
NUMBERS = re.compile(r"\s*\d+(\s+\d+)+\s*")
MAYBE_JOINING = re.compile(r"\s*[;|,+&/ ]\s*")


def _listed(value: Any) -> Any:
    """A table's cell may hold a list as Python prints it."""
    if isinstance(value, str) and WRITTEN_LIST.fullmatch(value.strip()):
        return re.findall(r"""['"](.*?)['"]""", value) or re.findall(r"\d+", value)
    return value


def _marks(fields: Fields) -> dict[str, str]:
    return {name: str(value).strip().lower() for name, value in fields.items() if name not in ("id", "group")}


def take_labels(fields: Fields, path: str | None, *, is_strict: bool) -> tuple[str, ...] | None:
    """For --multi-label: a list, labels joined by `;`, `|` or `,`, or a column of 0 or 1 for each class."""
    if not fields.keys() & {*LABEL_COLUMNS}:
        marks = _marks(fields)
        others = [name for name in marks if marks[name] not in MARKS]
        if is_strict and 0 < len(others) < len(marks):
            odd = others[0]
            raise BadRow(
                f"its {odd} is {fields[odd]!r:.40}, but a class's column holds 0 or 1. "
                f"If that is no class, add --ignore-fields {odd}, or --columns {odd}=label if it lists the classes"
            )
        if len(marks) < 2 or others:
            return None
        return tuple(name for name in marks if fields.take(name) is not None and MARKS[marks[name]])
    value = _listed(fields.take(*LABEL_COLUMNS))
    if isinstance(value, str):
        value = [] if value.strip() == "[]" else value.split() if NUMBERS.fullmatch(value) else JOINING.split(value)
    items = value if isinstance(value, list) else [value]
    if len(items) > 2 and {*map(str, items)} <= {"0", "1", "0.0", "1.0"}:
        raise BadRow("its labels are a row of zeros and ones. List the classes that it has, or give each a column")
    return tuple(filter(None, (_as_label(item, path, is_strict=True) for item in items)))


def take_label(fields: Fields, path: str | None, *, is_strict: bool) -> str | None:
    """From a label's column, or from a column for each class with a 1 in one of them."""
    if fields.keys() & {*LABEL_COLUMNS}:
        value = fields.take(*LABEL_COLUMNS)
        value = _listed(value) if is_strict else value
    else:
        is_table_of_marks = sum(mark in MARKS for mark in _marks(fields).values()) > 1
        marked = take_labels(fields, path, is_strict=is_strict and is_table_of_marks)
        if is_strict and marked == ():
            raise BadRow("it has 0 in the column of every class. For images without a class, add --multi-label")
        value = None if marked is None else [*marked]
    if isinstance(value, list):
        if is_strict and len(value) > 1:
            raise BadRow(f"it has the labels {first_few([*map(str, value)])}. {ONE_LABEL}")
        value = value[0] if len(value) == 1 else None
    return _as_label(value, path, is_strict=is_strict)


def _as_label(value: Any, path: str | None, *, is_strict: bool) -> str | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    label = "" if value is None else as_text(value, "the label").strip()
    # A folder was given its name on purpose.
    if is_strict and NO_VALUE.fullmatch(label) and label not in Path(path or "").parts:
        raise BadRow(f"its label is {label}, which stands for a missing value")
    return label or None


@lru_cache(maxsize=2**16)
def normalised(label: str) -> str:
    """The same for labels that look the same, and for the 1.0 that pandas makes of a 1."""
    visible = re.sub("[\u200b\u2060\ufeff\u00ad]", "", unicodedata.normalize("NFC", label))
    return re.sub(r"^(\d+)\.0+$", r"\1", " ".join(visible.split()))


def folded(label: str) -> str:
    """The same for labels that differ only in case, or in how their words are joined."""
    return re.sub(r"(?<=[^\W\d])[-_ ](?=\w)|(?<=\w)[-_ ](?=[^\W\d])", "", normalised(label).casefold())


def spelling_of(config: Config) -> Callable[[str], str]:
    """A function that gives the same for the labels of one class."""
    return folded if config.similar_labels == "merge" else normalised


def merge_spellings(labels: Counter[str], spelling: Callable[[str], str]) -> dict[str, str]:
    """Each label's class. One with a single spelling keeps it, and one with several gets the most common."""
    spellings = defaultdict(list)
    for label, _ in labels.most_common():
        spellings[spelling(label)].append(label)
    classes = {label: normalised(own[0]) if len(own) > 1 else label for own in spellings.values() for label in own}
    if changed := [label for label in labels if label != classes[label]]:
        log.warning(
            "%d image(s) have a label that is another spelling of a class, and was normalised: %s",
            sum(labels[label] for label in changed),
            first_few([f"{label!a} to {classes[label]}" for label in changed]),
        )
    return classes


def similar_labels(labels: Iterable[str]) -> list[str]:
    """Those that may or may not be one class, each set in words."""
    alike = defaultdict(set)
    for label in labels:
        alike[folded(label)].add(normalised(label))
    return [" and ".join(sorted(names)) for names in alike.values() if len(names) > 1]


def in_order(classes: Iterable[str]) -> list[str]:
    """As numbers, if all are numbers."""
    names = set(classes)
    width = max(map(len, names), default=0) if all(map(str.isdecimal, names)) else 0
    return sorted(names, key=lambda name: (name.zfill(width), name))


def joined_labels(labels: Collection[str]) -> set[str]:
    """Those that join other classes, or that occur in two orders. ImageNet's "tench, Tinca tinca" is one class."""
    known = set(labels)
    parts = {label: frozenset(filter(None, JOINING.split(label))) for label in known}
    orders = Counter(parts.values())
    return {label for label, own in parts.items() if len(own) > 1 and (own <= known or orders[own] > 1)}


def spaced_labels(labels: Collection[str]) -> list[str]:
    """Those whose words are all labels too."""
    return sorted(label for label in labels if len(words := {*label.split()}) > 1 and all(w in labels for w in words))


def warn_of_doubtful(classes: Collection[str]) -> None:
    known = set(classes)
    shared = Counter(part for name in classes for part in set(JOINING.split(name)))
    doubtful = [
        name
        for name in classes
        if (len(words := set(MAYBE_JOINING.split(name))) > 1 and words <= known)
        or (re.search("[;|]", name) and any(shared[part] > 1 for part in JOINING.split(name)))
    ]
    if doubtful:
        log.warning(
            "these look like several labels, but each is one class. With --multi-label, `;` separates labels: %s",
            first_few(doubtful),
        )
