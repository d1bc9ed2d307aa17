"""The counts behind Donut's field F1 (Kim et al., 2022), for targets that are JSON."""

import json
import re
from collections import Counter
from typing import Any
from zlib import crc32

from tunebook.evaluation.edits import LONGEST_PREDICTION

FENCED = re.compile(r"```(?:json)?(.*?)(?:```\s*$|\Z)", re.DOTALL | re.IGNORECASE | re.MULTILINE)

# An object is a tuple of its keys and values, since a dict would forget all but the last of a repeated key.
Json = tuple[tuple[str, Any], ...] | list[Any]


def count_fields(prediction: str, reference: str) -> tuple[int, int, int] | None:
    """Fields that match, that are predicted and that the reference has. Summed over a data set, they give
    F1 = 2 * matched / (predicted + reference). None unless the reference is a JSON object or a list of them."""
    truth, _ = _parse(reference)
    if not all(isinstance(item, tuple) for item in (truth if isinstance(truth, list) else [truth])):
        return None
    said, unread = _parse(prediction) if len(prediction) <= LONGEST_PREDICTION else (None, prediction)
    predicted, expected = _fields(said), _fields(truth)
    # If broken JSON had no fields, breaking it would hide the wrong ones.
    broken = unread.count(",") + 1 if "{" in unread or "[" in unread else 0
    return (predicted & expected).total(), predicted.total() + broken, expected.total()


def value_text(value: Any) -> str:
    """The same for 12 and 12.00."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _parse(text: str) -> tuple[Json | None, str]:
    """The text's object or list, and the text that is not part of it."""
    candidates = [(text, "")]
    if fenced := FENCED.search(text):
        candidates.append((fenced[1], text[: fenced.start()] + text[fenced.end() :]))
    for candidate, rest in candidates:
        try:
            value = json.loads(candidate, object_pairs_hook=tuple)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, tuple | list):
            return value, rest
    return None, text


def _fields(root: Json | None) -> Counter[tuple[int, str]]:
    """A field is a path of keys, without list indices, and a value as text. Null and blank values are absent."""
    fields: Counter[tuple[int, str]] = Counter()
    pending: list[tuple[int, Any]] = [(0, root)]  # A path is its checksum, or each field would copy a long key.
    while pending:
        path, value = pending.pop()
        if isinstance(value, tuple):
            pending += [(crc32(f".{key}".encode(errors="surrogatepass"), path), item) for key, item in value]
        elif isinstance(value, list):
            pending += [(path, item) for item in value]
        elif value is not None and (text := value_text(value).strip()):
            fields[path, text] += 1
    return fields
