"""ms-swift's `objects`: the names and the boxes that <ref-object> and <bbox> stand for in a row's text."""

import re
from dataclasses import dataclass, replace
from typing import Any

from tunebook.conversations.values import Message, as_list, as_number, from_json, is_blank, map_texts
from tunebook.core.errors import BadRow
from tunebook.data.fields import Fields
from tunebook.data.formats.pdf_tiff import first_bytes, is_pdf
from tunebook.data.images import image_size
from tunebook.data.media import Media, file_of
from tunebook.data.rows import as_text

NAME_MARKER, BOX_MARKER = "<ref-object>", "<bbox>"
# The coordinate of an image's far edges. None stands for its size in pixels.
SCALES = {"real": None, "norm1": 1, "norm1000": 1000}
OVERHANG = 0.02  # of a side. Labelling tools round, and let a box run a little over the edge.


@dataclass(frozen=True)
class Box:
    coordinates: tuple[float, ...]  # x1, y1, x2, y2, or a point's x, y
    scale: int | None
    image: Media | None  # whose pixels they count, without a scale
    is_stated: bool = True  # whether the row gives its bbox_type

    def fractions(self) -> list[float]:
        """Of the upright image's width and height, from 0 to 1. This reads the image's header."""
        sides = (self.scale or 1,) * 2 if self.image is None else image_size(self.image)
        if self.image and is_pdf(first_bytes(file_of(self.image))):
            raise BadRow(
                "its box is in pixels, which a PDF does not have. Give it with the bbox_type norm1 or norm1000"
            )
        found = [value / sides[index % 2] for index, value in enumerate(self.coordinates)]
        if not all(-OVERHANG <= value <= 1 + OVERHANG for value in found):
            raise BadRow(f"its box {_shown(self.coordinates)} lies outside {sides[0]} x {sides[1]}; see bbox_type")
        return [min(1.0, max(0.0, value)) for value in found]


def take_objects(row: Fields, messages: list[Message], images: list[Media]) -> tuple[list[Message], list[list[Box]]]:
    """The messages with the names filled in, and the boxes of each <bbox>, whose form is up to the model."""
    text = str(messages)
    if is_blank(row["objects"]) or not (NAME_MARKER in text or BOX_MARKER in text):
        return messages, []  # Many data sets keep annotations under this name.
    given = from_json(row.pop("objects"), "objects")
    if not all(isinstance(each, dict) for each in as_list(given)):
        raise BadRow("objects must be an object with ref and bbox")
    if isinstance(given, dict):
        names, boxes = _from_columns(row.inner(given, "objects"), images)
    else:
        names, boxes = _from_entries([row.inner(entry, "objects") for entry in as_list(given)], images)

    boxes = _as_fractions_if_all_are(boxes)
    for marker, values, what in ((NAME_MARKER, names, "name(s)"), (BOX_MARKER, boxes, "box(es)")):
        if values and marker not in text:
            row.notes.append(f"have no {marker} marker for the {what} in their objects, which are not used")
        elif text.count(marker) != len(values):
            raise BadRow(f"it has {text.count(marker)} {marker} marker(s) but {len(values)} {what} in its objects")
    remaining = (as_text(name, "an object's name") for name in names)
    named = map_texts(messages, lambda text: re.sub(NAME_MARKER, lambda _: next(remaining), text))
    if str(named).count(BOX_MARKER) != text.count(BOX_MARKER):
        raise BadRow(f"an object's name contains {BOX_MARKER}")
    return named, boxes if BOX_MARKER in text else []


def _as_fractions_if_all_are(boxes: list[list[Box]]) -> list[list[Box]]:
    """Nobody marks an object inside the first pixel, so such numbers are shares of the image's sides."""
    in_pixels = [box for own in boxes for box in own if box.scale is None]
    small = [box for box in in_pixels if max(box.coordinates) <= 1 + OVERHANG and any(box.coordinates)]
    if len(small) < sum(any(box.coordinates) for box in in_pixels) or any(box.is_stated for box in small):
        for box in (box for box in small if not all(value.is_integer() for value in box.coordinates)):
            raise BadRow(
                f"its box {_shown(box.coordinates)} is in pixels, but lies inside the first one. "
                "For numbers from 0 to 1, set its bbox_type to norm1"
            )
        return boxes
    return [[replace(box, scale=1, image=None) if box in small else box for box in own] for own in boxes]


def _from_columns(objects: Fields, images: list[Media]) -> tuple[list[Any], list[list[Box]]]:
    boxes, kind = _several(objects.take("bbox")), objects.take("bbox_type")
    numbers = as_list(objects.take("image_id")) + [0] * len(boxes)
    found = [[_box(box, kind, number, images)] for box, number in zip(boxes, numbers, strict=False)]
    return as_list(objects.take("ref")), found


def _from_entries(entries: list[Fields], images: list[Media]) -> tuple[list[Any], list[list[Box]]]:
    """The older form, in which one name may have several boxes."""
    names, boxes = [], []
    for entry in entries:
        names += as_list(entry.take("caption", "ref"))
        kind, number = entry.take("bbox_type"), entry.take("image", "image_id", default=0)
        if own := [_box(box, kind, number, images) for box in _several(entry.take("bbox"))]:
            boxes.append(own)
    return names, boxes


def _several(value: Any) -> list[Any]:
    values = as_list(value)
    return values if not values or isinstance(values[0], list) else [values]


def _box(values: Any, kind: Any, number: Any, images: list[Media]) -> Box:
    coordinates = tuple(as_number(value, "a box's coordinate") for value in as_list(values))
    if len(coordinates) not in (2, 4) or any(a > b for a, b in zip(coordinates, coordinates[2:], strict=False)):
        raise BadRow(f"its box {_shown(coordinates)} is neither [left, top, right, bottom] nor a point [x, y]")
    is_stated = bool(kind)
    if (kind := str(kind or "real").replace("_", "")) not in SCALES:
        raise BadRow(f"its bbox_type is {kind}; the types are {', '.join(SCALES)}")
    if SCALES[kind]:
        return Box(coordinates, SCALES[kind], None)
    if number not in range(len(images)):
        raise BadRow(f"a box is in pixels of image {number!r}, counted from 0, but it has {len(images)} image(s)")
    return Box(coordinates, None, images[int(number)], is_stated)


def _shown(coordinates: tuple[float, ...]) -> str:
    return "[" + ", ".join(f"{value:g}" for value in coordinates) + "]"
