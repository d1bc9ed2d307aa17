"""Images as a model's own processor prepares them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from PIL import Image
from transformers import BatchFeature

from tunebook.core.errors import BadRow

OFFSETS = "text_replacement_offsets"
TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", OFFSETS)
# Processors that cut tiles scale the longer side to a fixed length, so a thin image is the one that costs least.
SMALL_SIZE, PAGE_SIZE = (224, 56), (1190, 1684)


class Prepared(NamedTuple):
    texts: list[str]  # what takes the place of each image's placeholder
    media: dict[str, torch.Tensor]


def prepare_images(processor: Any, images: Sequence[Image.Image]) -> Prepared:
    """Those of one sample."""
    if not images:
        return Prepared([], {})
    try:
        placeholders = processor.image_token * len(images)
        inputs = processor(images=[[*images]], text=[placeholders], return_text_replacement_offsets=True)
    except ValueError as error:
        raise BadRow(f"the processor refuses its image: {error}") from None
    media = BatchFeature({name: value for name, value in inputs.items() if name not in TEXT_INPUTS}, tensor_type="pt")
    return Prepared([place["replacement"] for place in inputs[OFFSETS][0]], dict(media))


def dummy_image(size: tuple[int, int] = SMALL_SIZE) -> Image.Image:
    return Image.linear_gradient("L").resize(size).convert("RGB")


def estimate_tokens(processor: Any, sizes: Sequence[tuple[int, int]]) -> int | None:
    """From the widths and heights alone, without the marks around the tiles. None if the processor cannot tell."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        counted = getattr(processor, "_get_num_multimodal_tokens")(image_sizes=[size[::-1] for size in sizes])  # noqa: B009
        return int(sum(counted.num_image_tokens)) if sizes else 0
    return None


def stock_positions(base: Any, ids: torch.Tensor, media: dict[str, torch.Tensor]) -> torch.Tensor:
    """[axes, T], from the model's own rule if it has one. `base` is below the head, and needs no weights."""
    if not hasattr(base, "get_rope_index"):
        return torch.arange(len(ids))[None]
    grids = {name: value for name, value in media.items() if not value.is_floating_point()}
    marks = (ids == base.config.image_token_id).long()
    return base.get_rope_index(ids[None], mm_token_type_ids=marks[None], **grids)[0][:, 0]
