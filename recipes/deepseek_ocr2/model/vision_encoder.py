"""Has SAM take a micro-batch's views in turns, which bounds its memory and, on a CPU, keeps work in the cache.

The turns are inside each block, so that ranks with different images gather its weights equally often.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.models.deepseek_ocr2.modeling_deepseek_ocr2 import DeepseekOcr2SamVisionLayer

from tunebook.hardware import runs_on_cpu

from ..data import image_tokens

PATCHES_AT_ONCE, PATCHES_AT_ONCE_ON_CPU = 8 * 64**2, 64**2  # A global view has 64 x 64.


def run_vision_encoder(base: Any, media: dict[str, torch.Tensor]) -> torch.Tensor:
    """The encoder's config asks for a cache that it never uses, and transformers would warn of that."""
    return torch.cat(base.get_image_features(**media, use_cache=False, return_dict=True).pooler_output)


def split_pictures(_model_config: Any, media: dict[str, torch.Tensor]) -> list[tuple[dict[str, torch.Tensor], int]]:
    images, counts = [], media["num_local_patches"]
    all_tiles = media.get("pixel_values_local", media["pixel_values"][:0]).split(counts.tolist())
    for view, count, tiles in zip(media["pixel_values"].split(1), counts.split(1), all_tiles, strict=True):
        own = {"pixel_values": view, "num_local_patches": count} | ({"pixel_values_local": tiles} if count else {})
        images.append((own, image_tokens(view.shape[-1], len(tiles), tiles.shape[-1])))
    return images


def largest_pictures(model_config: Any, _config: Any) -> list[tuple[dict[str, torch.Tensor], int]]:
    """An image without tiles. A tile has as many pixels for each token, and in SAM a smaller attention."""
    side = model_config.vision_config.sam_config.image_size
    media = {"pixel_values": torch.empty(1, 3, side, side, device="meta"), "num_local_patches": torch.tensor([0])}
    return [(media, image_tokens(side, 0, side))]


def take_views_in_turns(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, DeepseekOcr2SamVisionLayer):
            module.forward = partial(_views_in_turns, module.forward)


def views_at_once(patches: int, *, on_cpu: bool) -> int:
    return max(1, (PATCHES_AT_ONCE_ON_CPU if on_cpu else PATCHES_AT_ONCE) // patches)


def _views_in_turns(forward: Callable[[torch.Tensor], torch.Tensor], views: torch.Tensor) -> torch.Tensor:
    """[views, rows, columns, H]"""
    views = views.contiguous()  # The patch embedding leaves H outermost, which each norm and sum would have to undo.
    turns = views.split(views_at_once(views.shape[1:3].numel(), on_cpu=runs_on_cpu(views)))
    return forward(views) if len(turns) == 1 else torch.cat([*map(forward, turns)])
