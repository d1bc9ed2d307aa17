"""The fields of an output. A field is a value that is no object, under the path of its keys. A list is one field."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tunebook.data.formats.json_csv import WrittenNumber, is_too_deep
from tunebook.data.formats.json_text import as_json

GAP = re.compile(r"[\s,:]*")


def _refuse(constant: str) -> None:
    raise ValueError(constant)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return found


DECODER = json.JSONDecoder(parse_float=WrittenNumber, parse_constant=_refuse, object_pairs_hook=_without_repeats)


def object_in(text: str | None) -> dict[str, Any] | None:
    """None unless the whole text is one JSON object."""
    with suppress(ValueError, RecursionError):
        if text and text.lstrip().startswith("{") and not is_too_deep(value := DECODER.decode(text)):
            return dict(value)
    return None


def flattened(value: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted path. Null and blank values are absent."""
    found: dict[str, Any] = {}
    for key, item in value.items():
        if isinstance(item, dict):
            found |= flattened(item, f"{prefix}{key}.")
        elif item not in (None, []) and str(item).strip():
            found[prefix + key] = item
    return found


def in_any_spelling(text: str) -> str:
    """The same for a JSON object with and without a schema's order. Any other text stays."""

    def ordered(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: ordered(value[key]) for key in sorted(value)}
        return [*map(ordered, value)] if isinstance(value, list) else value

    return text if (value := object_in(text)) is None else as_json(ordered(value))


def shown(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else as_json(value)


def spans_in(text: str, start: int = 0, prefix: str = "") -> Iterator[tuple[str, int, int]]:
    """Where each field's value starts and ends, in a text that `object_in` takes."""

    def after_gap(place: int) -> int:
        return GAP.match(text, place).end()  # type: ignore[union-attr]

    place = after_gap(text.index("{", start) + 1)
    while text[place] != "}":
        key, place = DECODER.raw_decode(text, place)
        value, end = DECODER.raw_decode(text, place := after_gap(place))
        yield from spans_in(text, place, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, place, end)]
        place = after_gap(end)
