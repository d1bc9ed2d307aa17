"""Cameras and scanners often store 10, 12 or 14 bits in a file of 16, which then looks nearly black."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from tunebook import log
from tunebook.data import Media, Selection

from .reader import LabelledImage

IMAGES_SAMPLED = 32
USUAL_LEVELS = (255, 1023, 4095, 16383)


def warn_of_white_level(records: Selection[LabelledImage], white_level: int | None) -> None:
    spread = range(0, len(records), len(records) // IMAGES_SAMPLED + 1)
    if not (peaks := [peak for index in spread if (peak := _peak(records[index].media))]):
        return
    found = f"in a sample of {len(peaks)} images of 16 bits, the highest value is {max(peaks):.0f}"
    highest = max(peaks) - 1  # Some programs scale to 4096, not 4095.
    if white_level and highest > white_level:
        log.warning("%s. All above --white-level %d is white", found, white_level)
    elif not white_level and (level := next((each for each in USUAL_LEVELS if highest <= each), None)):
        log.warning("%s of 65535, so they are nearly black. If %d is white, give --white-level %d", found, level, level)


def _peak(media: Media) -> float | None:
    """None for other images than grey ones of 16 or 32 bits. A broken one is reported when it is loaded."""
    if not isinstance(media, Path | bytes):  # a page of a document
        return None
    file = io.BytesIO(media) if isinstance(media, bytes) else media
    with suppress(OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError), Image.open(file) as image:
        if image.mode.startswith("I"):
            return float(np.asarray(image).max())
    return None
