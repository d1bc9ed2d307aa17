"""Runs the vision tower with its patches' positions and bounds worked out on the host.

Left to itself, it reads them back from the device in every block.
"""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.vision_utils import get_vision_cu_seqlens, get_vision_position_ids

from tunebook.core.hardware import to_device


def run_tower(base: Any, media: dict[str, torch.Tensor]) -> torch.Tensor:
    tower, pixels, grid = base.visual, media["pixel_values"], media["image_grid_thw"]
    bounds = get_vision_cu_seqlens(grid)
    return tower(
        pixels,
        grid_thw=to_device(grid, pixels.device),
        position_ids=to_device(get_vision_position_ids(grid, tower.spatial_merge_size), pixels.device),
        # Flash attention reads the bounds on the device; the other kernels split by them on the host.
        cu_seqlens=to_device(bounds, pixels.device) if "flash" in tower.config._attn_implementation else bounds,
        max_seqlen=int(bounds.diff().max()),
    ).pooler_output


def send_lengths_to_device(model: PreTrainedModel) -> None:
    """The pictures' lengths come from the bounds on the host, and the embeddings need them on the device."""
    model.model.visual.embeddings.register_forward_pre_hook(_lengths_to_device)


def _lengths_to_device(_embeddings: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    patches, lengths, *rest = inputs
    return patches, to_device(lengths, patches.device), *rest


def example_picture(model_config: Any) -> dict[str, torch.Tensor]:
    """Four by six random patches, for the self-check."""
    sizes = model_config.vision_config
    pixels = torch.randn(4 * 6, sizes.in_channels * sizes.temporal_patch_size * sizes.patch_size**2)
    return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 6]])}
