"""A JSON value as the text that a model learns."""

import json
import math
from datetime import date
from decimal import Decimal
from typing import Any

from tunebook.core.errors import BadRow
from tunebook.data.formats.json_csv import WrittenNumber

SEPARATORS = ", ", ": "
NULL = object()  # a null that stays


def as_json(value: Any) -> str:
    """Numbers keep their spelling. A field that is null counts as absent, since Parquet pads with it."""
    between_items, after_key = SEPARATORS
    if isinstance(value, dict):
        pairs = (as_json(str(key)) + after_key + as_json(item) for key, item in value.items() if item is not None)
        return f"{{{between_items.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{between_items.join(map(as_json, value))}]"
    if isinstance(value, WrittenNumber | Decimal):
        return value.text if isinstance(value, WrittenNumber) else str(value)
    if isinstance(value, date):
        return as_json(value.isoformat())
    if (isinstance(value, float) and not math.isfinite(value)) or not isinstance(value, str | int | float | None):
        if value is NULL:
            return "null"
        raise BadRow(f"its target holds {value!r:.40}, which JSON has no form for")
    return json.dumps(value, ensure_ascii=False)
