"""Finds the training rows whose images are scaled or recompressed copies of evaluation images."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunebook.core.errors import log
from tunebook.data.media import Media, file_of, media_digest
from tunebook.data.near_duplicates import group_images
from tunebook.data.selection import Selection
from tunebook.data.survey import HAS_IMAGES, content_key, input_key

MOST_ROWS = 50_000  # with images. Each is decoded, which takes some milliseconds.


@dataclass(frozen=True)
class Twins:
    repeats: list[int] = field(default_factory=list)  # the training records that ask what an evaluation record asks
    # By training record: the keys of the evaluation's inputs and images that training on it gives away.
    given_away: dict[int, set[int]] = field(default_factory=dict)


def find_twins(training: Selection[Any], held_out: Selection[Any]) -> Twins:
    """Every rank must call this."""
    counts = [int(side.numbers(HAS_IMAGES).sum()) for side in (training, held_out)]
    if sum(counts) > MOST_ROWS and all(counts):
        log.info(
            "with over %d rows of images, only those with the same bytes count as the same in both sets", MOST_ROWS
        )
    if sum(counts) > MOST_ROWS or not all(counts):
        return Twins()
    images = group_images(training, held_out)
    is_training = images.rows < len(training)
    groups, versions = np.unique(np.unique(np.stack([images.groups, images.contents]), axis=1)[0], return_counts=True)
    common = np.intersect1d(images.groups[is_training], images.groups[~is_training])
    entries = np.flatnonzero(np.isin(images.groups, np.intersect1d(common, groups[versions > 1])))

    group_of: dict[str, str] = {}  # by digest
    image_keys: dict[str, set[int]] = {}  # by group, of the evaluation's images
    for entry in entries.tolist():
        row, group = int(images.rows[entry]), f"group {images.groups[entry]}"
        media = (training.images(row) if is_training[entry] else held_out.images(row - len(training)))[
            images.places[entry]
        ]
        group_of[media_digest(media)] = group
        if not is_training[entry]:
            image_keys.setdefault(group, set()).add(content_key([file_of(media)], media_digest))

    def as_group(media: Media) -> str:
        return group_of.get(own := media_digest(media), own)

    input_keys: dict[int, set[int]] = {}  # likewise, by the key that a group gives in place of each image
    for row in np.unique(images.rows[entries[~is_training[entries]]] - len(training)).tolist():
        for parts in held_out.inputs(row)[-1:]:
            input_keys.setdefault(input_key(parts, as_group), set()).add(input_key(parts, media_digest))
    twins = Twins()
    for row in np.unique(images.rows[entries[is_training[entries]]]).tolist():
        asked = {key for parts in training.inputs(row) for key in input_keys.get(input_key(parts, as_group), ())}
        twins.repeats.extend([row] * bool(asked))
        twins.given_away[row] = asked.union(*(image_keys.get(as_group(media), ()) for media in training.images(row)))
    return twins
