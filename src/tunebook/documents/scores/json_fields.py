"""The counts behind Donut's field F1 (Kim et al., 2022), for targets that are JSON."""

import json
import re
from collections import Counter
from typing import Any

FENCED = re.compile(r"```(?:json)?(.*?)(?:```\s*$|\Z)", re.DOTALL | re.IGNORECASE | re.MULTILINE)


def count_fields(prediction: str, reference: str) -> tuple[int, int, int] | None:
    """Fields that match, that are predicted and that the reference has. Summed over a data set, they give
    F1 = 2 * matched / (predicted + reference). None unless the reference is a JSON object or a list of them."""
    truth = _parse(reference)
    if not all(isinstance(item, dict) for item in (truth if isinstance(truth, list) else [truth])):
        return None
    predicted, expected = _fields(_parse(prediction)), _fields(truth)
    return (predicted & expected).total(), predicted.total(), expected.total()


def _parse(text: str) -> Any:
    fenced = FENCED.search(text)
    for candidate in [text, fenced[1]] if fenced else [text]:
        try:
            value = json.loads(candidate)
        except (ValueError, RecursionError):
            continue
        return value if isinstance(value, dict | list) else None
    return None


def _fields(root: Any) -> Counter[tuple[str, str]]:
    """A field is a path of keys, without list indices, and a value as text. Null and blank values are absent."""
    fields: Counter[tuple[str, str]] = Counter()
    pending = [("", root)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, dict):
            pending += [(f"{path}.{key}", item) for key, item in value.items()]
        elif isinstance(value, list):
            pending += [(path, item) for item in value]
        elif value is not None and (text := str(value).strip()):
            fields[path, text] += 1
    return fields
