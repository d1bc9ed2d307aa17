"""Finds the value of white in the data's grey images of 16 bits, which often hold only 10, 12 or 14."""

from dataclasses import replace
from typing import Any, TypeVar

from tunebook.core.errors import InputError, log
from tunebook.data.images import deep_peak, white_level_of
from tunebook.data.selection import Selection
from tunebook.settings.common import ImageSettings

C = TypeVar("C", bound=ImageSettings)

ROWS_SAMPLED, IMAGES_DECODED = 256, 32  # of each selection


def with_white_level(config: C, *selections: Selection[Any] | None) -> C:
    """The level that these images show. Where they disagree with each other or with the loaded run, a flag must say."""
    if "white_level" not in config.left_to_data:
        return config
    peaks = {peak: place for records in selections if records for peak, place in _peaks(records)}
    if not peaks:
        return config
    lowest, highest = min(peaks), max(peaks)
    level = config.white_level or white_level_of(highest)
    # A tuned model may meet an image that is darker than its own, but not one that it would see as nearly black.
    least = level / 8 if config.white_level else (level + 1) / 4 + 1
    if lowest < least or highest > level + 1:
        found = f"the highest value is {lowest} in {peaks[lowest]}" + f", and {highest} in {peaks[highest]}" * (
            len(peaks) > 1
        )
        trained = f", and the model was trained with {level}" * bool(config.white_level)
        raise InputError(
            f"it is not clear which value is white in the images of 16 bits: {found}{trained}. "
            "Give --white-level, such as 4095 for 12 bits or 65535 for 16. Images of different depths need converting"
        )
    if not config.white_level:
        log.info("white is %d in the images of 16 bits, since their highest value is %d", level, highest)
    return replace(config, white_level=level)


def _peaks(records: Selection[Any]) -> list[tuple[int, str]]:
    """Of images from all over the data. A black one tells nothing."""
    found: list[tuple[int, str]] = []
    for index in records.some(ROWS_SAMPLED):
        found += [(peak, records.where(index)) for peak in map(deep_peak, records.images(index)[:2]) if peak]
        if len(found) >= IMAGES_DECODED:
            break
    return found
