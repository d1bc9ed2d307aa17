"""A field's value, however the file has spelled it. In a table every cell is text."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tunebook.core.errors import BadRow
from tunebook.data.fields import Fields
from tunebook.data.formats.json_csv import TOO_DEEP, is_too_deep

Message = dict[str, Any]

SWITCHES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def is_blank(value: Any) -> bool:
    """pandas writes NaN for a missing value."""
    return value in (None, "", [], {}) or value != value


def take_filled(fields: Fields, *names: str) -> dict[str, Any]:
    """Takes out all of these fields, and returns those that hold something."""
    if not fields or fields.keys().isdisjoint(names):
        return {}
    return {name: value for name in names if name in fields and not is_blank(value := fields.pop(name))}


def refuse(fields: Fields, names: tuple[str, ...], reason: str) -> None:
    for name in take_filled(fields, *names):
        raise BadRow(f"its field {name} {reason}. --ignore-fields {name} drops it")


def as_list(value: Any) -> list[Any]:
    return [] if value in (None, "") else list(value) if isinstance(value, list) else [value]


def as_switch(value: Any) -> bool | None:
    """None if it is neither on nor off."""
    return SWITCHES.get(str(value).strip().lower())


def as_number(value: Any, what: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    raise BadRow(f"{what} must be a number, not {value!r:.40}")


def from_json(value: Any, what: str) -> Any:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRow(f"{what} is not valid JSON ({error})") from None
    if is_too_deep(parsed):
        raise BadRow(f"{what}: {TOO_DEEP}")
    return parsed


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of lists and dicts, with their texts changed in order."""
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
