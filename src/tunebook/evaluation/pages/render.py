"""Fills a page's template. Everything that it is given is escaped."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from tunebook.core.errors import BadRow
from tunebook.data.images import Media, load_image
from tunebook.evaluation.formatting import format_interval, format_number

IMAGE_SIDE = 1600  # A page of text is still legible.


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"data_uri": _data_uri, "number": format_number, "interval": format_interval}
    return environment


def _data_uri(media: Media) -> str:
    try:
        image = load_image(media)
    except BadRow:
        return ""  # The file has gone since it was scored, which is no reason to fail a finished run.
    image.thumbnail((IMAGE_SIDE, IMAGE_SIDE))
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()


def as_text(answer: Any) -> str:
    """A prediction or a reference, which may be a list of accepted answers."""
    return (" | ".join(dict.fromkeys(map(str, answer))) if isinstance(answer, list) else str(answer)) or "(nothing)"
