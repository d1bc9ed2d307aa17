"""Runs the vision encoder with its patches' positions and bounds worked out on the host.

Left to itself, it reads them back from the device in every block.
"""

import math
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.vision_utils import get_vision_cu_seqlens, get_vision_position_ids

from tunebook.hardware import ascend_host, to_device
from tunebook.vlm import enable_segment_attention

from ..config import Config

PROCESSOR_MOST_PIXELS = 6144 * 28 * 28


def run_vision_encoder(base: Any, media: dict[str, torch.Tensor]) -> torch.Tensor:
    encoder, pixels, grid = base.visual, media["pixel_values"], media["image_grid_thw"]
    bounds = get_vision_cu_seqlens(grid)
    return encoder(
        pixels,
        grid_thw=to_device(grid, pixels.device),
        position_ids=to_device(get_vision_position_ids(grid, encoder.spatial_merge_size), pixels.device),
        # Flash attention reads the bounds on the device; the other kernels split by them on the host.
        cu_seqlens=to_device(bounds, pixels.device) if "flash" in encoder.config._attn_implementation else bounds,
        max_seqlen=int(bounds.diff().max()),
    ).pooler_output


def split_pictures(model_config: Any, media: dict[str, torch.Tensor]) -> list[tuple[dict[str, torch.Tensor], int]]:
    grids, per_token = media["image_grid_thw"], model_config.vision_config.spatial_merge_size**2
    patches = media["pixel_values"].split(grids.prod(dim=1).tolist())
    return [
        ({"pixel_values": own, "image_grid_thw": grid}, len(own) // per_token)
        for own, grid in zip(patches, grids.split(1), strict=True)
    ]


def send_lengths_to_device(model: PreTrainedModel) -> None:
    """The images' lengths come from the bounds on the host, and the embeddings need them on the device."""
    model.model.visual.embeddings.register_forward_pre_hook(_lengths_to_device)


def _lengths_to_device(_embeddings: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    patches, lengths, *rest = inputs
    return patches, to_device(lengths, patches.device), *rest


def interpolate_where_possible(model: PreTrainedModel) -> None:
    """Positions are sampled bicubically. NPUs before the 910B cannot, and CANN before 9.1 has no gradient for it."""
    embeddings = model.model.visual.embeddings
    embeddings.forward = MethodType(_add_positions, embeddings)


def _add_positions(embeddings: Any, patches: torch.Tensor, *places: torch.Tensor) -> torch.Tensor:
    stock = type(embeddings).forward
    if _samples_bicubically(patches.device):
        return stock(embeddings, patches, *places)
    table = SimpleNamespace(weight=embeddings.position_embedding.weight.cpu())
    on_host = SimpleNamespace(position_embedding=table, interpolated_method=embeddings.interpolated_method)
    positions = stock(on_host, table.weight.new_zeros(len(patches), 1), *(each.cpu() for each in places))
    return patches + positions.to(patches.device)


def _samples_bicubically(device: torch.device) -> bool:
    return device.type != "npu" or not (ascend_host().is_first_generation or ascend_host().cann_is_before(9, 1))


def attend_in_one_call(model: PreTrainedModel) -> None:
    """Without flash attention, transformers calls the kernel for each image. This packs them into one call."""
    encoder = model.model.visual
    if enable_segment_attention(encoder):
        for block in encoder.blocks:
            block.attn.register_forward_pre_hook(_as_one_image, with_kwargs=True)


def _as_one_image(_attention: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    bounds = kwargs["cu_seqlens"]
    return args, kwargs | {"cu_seqlens": bounds[[0, -1]], "segment_lengths": bounds.diff().tolist()}


def downsample_by_product(model: PreTrainedModel) -> None:
    """Its kernel covers its whole input of 2 x 2 patches. As a convolution, that is very slow on a CPU."""
    layer = model.model.visual.downsample
    if type(layer) is nn.Conv2d:  # An adapter may have wrapped it.
        layer.__class__ = _WholeConv2d


class _WholeConv2d(nn.Conv2d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.linear(input.flatten(1), self.weight.flatten(1), self.bias)[..., None, None]


PATCHES = (send_lengths_to_device, interpolate_where_possible, attend_in_one_call, downsample_by_product)


def example_picture(model_config: Any) -> dict[str, torch.Tensor]:
    """Four by six random patches, for the self-check."""
    sizes = model_config.vision_config
    pixels = torch.randn(4 * 6, sizes.in_channels * sizes.temporal_patch_size * sizes.patch_size**2)
    return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 6]])}


def largest_pictures(model_config: Any, config: Config) -> list[tuple[dict[str, torch.Tensor], int]]:
    """One of about --max-pixels, so that a whole number of them fills a sample."""
    sizes, room = model_config.vision_config, config.seq_length - 1
    merge, pixels = sizes.spatial_merge_size, config.max_pixels or PROCESSOR_MOST_PIXELS
    tokens = room // math.ceil(room / max(1, pixels // (merge * sizes.patch_size) ** 2))
    width = sizes.in_channels * sizes.temporal_patch_size * sizes.patch_size**2
    patches = torch.empty(tokens * merge**2, width, device="meta")
    return [({"pixel_values": patches, "image_grid_thw": torch.tensor([[1, merge, tokens * merge]])}, tokens)]
