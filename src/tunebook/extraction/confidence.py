"""An output's fields, and how sure the model was of each."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tunebook.extraction.schema import fault_in, fields_of
from tunebook.extraction.values import object_in, spans_in
from tunebook.settings.extraction import ExtractionConfig


def valid_object(text: str, stopped: bool, config: ExtractionConfig) -> dict[str, Any] | None:
    """An output that was cut off is a failure, however it looks."""
    value = object_in(text) if stopped else None
    return None if value is None or fault_in(value, config) else value


def describe_fields(
    text: str,
    stopped: bool,
    config: ExtractionConfig,
    tokens: Sequence[Any] = (),
    log_probabilities: Sequence[float] = (),
    decode: Callable[[Any], str] = str,
) -> dict[str, Any]:
    """For a prediction under a schema: its `values`, or None, and their `confidences` by path.

    A confidence is the probability of the value's tokens, and that of an absent field the probability of all others.
    The `tokens` may have reasoning before the `text`.
    """
    if not (schema := config.fields_schema):
        return {}
    if (values := valid_object(text, stopped, config)) is None or (offset := decode(tokens).rfind(text)) < 0:
        return {"values": values, "confidences": {}}

    @cache
    def end_of(token: int) -> int:
        return len(decode(tokens[: token + 1])) - offset

    def tokens_of(start: int, end: int) -> range:
        places = range(len(tokens))
        return range(bisect_right(places, start, key=end_of), bisect_left(places, end, key=end_of) + 1)

    def probability(places: Any) -> float:
        return math.exp(sum(log_probabilities[place] for place in places))

    # What follows a number decides that it ends there.
    places = {path: tokens_of(start, end + text[end - 1].isdigit()) for path, start, end in spans_in(text)}
    absent = probability({*tokens_of(0, len(text))}.difference(*places.values()))
    confidences = {
        field.path: absent
        for field in fields_of(schema)
        if not any(path.startswith(f"{field.path}.") for path in places)
    }
    return {"values": values, "confidences": confidences | {path: probability(own) for path, own in places.items()}}


def least_confidence(row: dict[str, Any]) -> float:
    """Of its least sure field, or else of the whole. A failure has none."""
    if row["reached_cap"] or row.get("retried") or row.get("values", {}) is None:
        return 0.0
    return float(min(row["confidences"].values()) if row.get("confidences") else row.get("confidence", 0))
