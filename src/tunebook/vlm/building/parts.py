"""What a recipe tells the engine about its model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from tunebook.vlm.building.shrink import shrink_config
from tunebook.vlm.inputs.images import SplitImages, VisionEncoder, stock_vision_encoder
from tunebook.vlm.kernels.npu_fusion import Fusable


def _no_images(_model_config: Any, _config: Any) -> list[Any]:
    return []


@dataclass(frozen=True, kw_only=True)
class Parts:
    # The FSDP2 units below the root, inner ones first.
    units: Callable[[PreTrainedModel], Sequence[nn.Module]]
    # Sets which weights train, given the model with its adapters and the recipe's config.
    freeze: Callable[[nn.Module, Any], None]
    # Where LoRA goes: a regular expression for whole names of linear layers, and name endings of fused experts.
    lora_modules: str
    lora_parameters: Sequence[str] = ()
    # The names that --lora-targets takes besides `experts`, each with such an expression.
    lora_targets: Mapping[str, str] = field(default_factory=dict)
    tower: VisionEncoder = stock_vision_encoder
    # For --cp-size, so that a rank computes only the images in its part. Without it, it takes whole samples' media.
    split_pictures: SplitImages = None
    # For the self-check: the inputs of one small, random image, given the shrunken config. None for a text model.
    example_picture: Callable[[Any], dict[str, torch.Tensor]] | None
    # For the self-check: a sample's positions [axes, T], given the model below the head, its tokens and its media.
    # They must be those that the model works out when it is given none. Without this they are not checked.
    positions: Callable[[Any, torch.Tensor, dict[str, torch.Tensor]], torch.Tensor] | None = None
    # The recipe's own changes to the model. They must leave its results as they are.
    patches: Sequence[Callable[[PreTrainedModel], object]] = ()
    # For a plan without data, given the model's config and the recipe's: each kind of image that may take the most
    # memory for its tokens, as media on the meta device and their number.
    largest_pictures: Callable[[Any, Any], Sequence[tuple[dict[str, torch.Tensor], int]]] = _no_images
    fusable: Fusable = field(default_factory=lambda: Fusable(rms_norms=(), rotary={}))
    build: Callable[[PreTrainedConfig], PreTrainedModel] = AutoModelForImageTextToText.from_config
    shrink: Callable[[PreTrainedConfig], PreTrainedConfig] = shrink_config
