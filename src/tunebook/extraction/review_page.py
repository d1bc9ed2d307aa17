"""review.html: each image beside its prediction, to correct in a browser. It needs no server."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

from markupsafe import Markup

from tunebook.core.files import digest
from tunebook.data.media import Media
from tunebook.data.rows import Row
from tunebook.evaluation.pages.render import render
from tunebook.extraction.confidence import least_confidence
from tunebook.extraction.schema import Field, fields_of
from tunebook.extraction.values import flattened, object_in, shown
from tunebook.settings.extraction import ExtractionConfig


class Candidate(NamedTuple):
    picture: Media
    row: Row  # for training, without its target
    prediction: dict[str, Any]


def review_page(candidates: Sequence[Candidate], target: str, config: ExtractionConfig) -> str:
    """`target` is the field of a row that takes the corrected text."""
    script = (resources.files("tunebook.evaluation.pages") / "review.js").read_text(encoding="utf-8")
    fields = fields_of(config.fields_schema or {})
    pages = [
        {
            "title": each.prediction["id"],
            "picture": each.picture,
            "row": json.dumps(each.row),
            "note": _note(each.prediction),
            "boxes": _boxes(each.prediction, fields, config),
        }
        for each in candidates
    ]
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    key = digest(config.schema, config.path("save").absolute())
    return render("review.jinja", pages=pages, target=target, key=key, script=Markup(script), script_hash=script_hash)


def _note(prediction: dict[str, Any]) -> str:
    return "the output was cut off" if prediction["reached_cap"] else f"confidence {least_confidence(prediction):.2f}"


def _boxes(prediction: dict[str, Any], fields: Sequence[Field], config: ExtractionConfig) -> list[dict[str, Any]]:
    values = object_in(prediction["prediction"]) or {}
    # The boxes of the schema's fields would lose any further one.
    is_covered = all(any(f"{path}.".startswith(f"{field.path}.") for field in fields) for path in flattened(values))
    if not (fields and is_covered):
        kind = "required json" if config.fields_schema else "text"
        return [
            {
                "title": "text",
                "note": "",
                "path": "[]",
                "kind": kind,
                "value": prediction["prediction"],
                "is_doubtful": False,
            }
        ]
    boxes = []
    for field in fields:
        value: Any = values
        for key in field.keys:
            value = value.get(key) if isinstance(value, dict) else None
        confidence = prediction["confidences"].get(field.path, 0)
        boxes.append(
            {
                "title": field.path,
                "note": f"{confidence:.2f}",
                "path": json.dumps(field.keys),
                "kind": "required " * field.is_required + ("text" if field.is_text else "json"),
                "value": json.dumps(value, ensure_ascii=False)
                if isinstance(value, str) and not field.is_text
                else shown(value),
                "is_doubtful": confidence < config.doubt_below,
            }
        )
    return boxes
