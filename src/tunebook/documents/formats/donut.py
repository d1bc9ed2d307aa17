"""Donut's `ground_truth`, as in CORD and SynthDoG: JSON, of which only `gt_parse` is to be learned."""

import json
from decimal import Decimal

from tunebook.core.errors import BadRow
from tunebook.data.fields import Fields
from tunebook.data.formats.json_text import as_json
from tunebook.data.rows import as_text

KEYS = {"gt_parse", "gt_parses"}


def take_donut(fields: Fields, column: str | None) -> tuple[str | None, str] | None:
    """The question, if there is one, and the target. None if the row, whose text is in `column`, is not Donut's."""
    value = fields.get(column) if column else fields
    try:
        if isinstance(value, str) and value.lstrip().startswith("{") and '"gt_parse' in value:
            value = json.loads(value, parse_float=Decimal)
        if not isinstance(value, dict) or not KEYS & value.keys():
            return None
        if column:
            del fields[column]
        return _target(fields.inner(value, column) if column else fields)
    except (ValueError, TypeError, RecursionError) as error:
        raise BadRow(f"its gt_parse is not valid JSON ({error})") from None


def _target(truth: Fields) -> tuple[str | None, str]:
    parses = truth.take("gt_parses") or [truth.take("gt_parse")]
    if not isinstance(parses, list) or parses[0] is None:
        raise BadRow("it needs a gt_parse, or a list of them in gt_parses")
    if len({str(each.get("question")) for each in parses if isinstance(each, dict)}) > 1:
        raise BadRow("its gt_parses ask different questions. Give each a row of its own")
    if len(parses) > 1:
        truth.notes.append("have several gt_parses, of which the first is used")
    parse = parses[0]
    keys = set(parse) if isinstance(parse, dict) else None
    if keys == {"text_sequence"}:  # Donut's own rule for plain reading
        return None, as_text(parse["text_sequence"], "text_sequence")
    if keys == {"question", "answer"}:
        return as_text(parse["question"], "question"), as_text(parse["answer"], "answer")
    return None, as_text(parse if isinstance(parse, str) else as_json(parse), "gt_parse")
