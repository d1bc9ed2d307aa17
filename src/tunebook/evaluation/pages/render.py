"""Fills a page's template. Everything that it is given is escaped."""

import base64
import io
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from tunebook.core.errors import BadRow
from tunebook.data.images import load_image
from tunebook.data.media import Media
from tunebook.evaluation.examples import Stretch
from tunebook.evaluation.formatting import format_interval, format_number
from tunebook.evaluation.pages.chart import HEIGHT, WIDTH

IMAGE_SIDE = 1600  # A page of text is still legible.
# What one sample may add to a page. The characters are those of each of its texts.
MOST_PICTURES, MOST_CHARACTERS = 8, 20_000


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"data_uri": _data_uri, "number": format_number, "interval": format_interval}
    environment.globals |= {"shortened": _shortened, "most_pictures": MOST_PICTURES, "chart_size": (WIDTH, HEIGHT)}
    return environment


def _shortened(text: str | Sequence[Stretch]) -> Iterator[Stretch]:
    """A long stretch loses its middle, so that a mark after it is still seen."""
    stretches, room, kept = [(text, "")] if isinstance(text, str) else text, MOST_CHARACTERS, MOST_CHARACTERS // 5
    is_long = sum(len(stretch) for stretch, _ in stretches) > room
    for place, (stretch, mark) in enumerate(stretches):
        if room < 0:
            yield _left_out(sum(len(rest) for rest, _ in stretches[place:]))
            return
        if is_long and len(stretch) > 2 * kept:
            yield from ((stretch[:kept], mark), _left_out(len(stretch) - 2 * kept), (stretch[-kept:], mark))
        else:
            yield stretch, mark
        room -= min(len(stretch), 2 * kept)


def _left_out(characters: int) -> Stretch:
    return f" [{characters:,} characters are not shown] ", "quiet"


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
