"""--image-size and --whole-image, as changes to the backbone's image processor, so that an export carries them."""

from copy import deepcopy
from typing import Any

import torch
from PIL import Image
from transformers import ViTImageProcessor

from tunebook import InputError


def is_timm(processor: Any) -> bool:
    return hasattr(processor, "data_config")


def process(processor: Any, image: Image.Image) -> torch.Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0]


def normalise(processor: Any, image: Image.Image) -> torch.Tensor:
    """Of an image that has the right size already."""
    if is_timm(processor):
        to_tensor, scale = processor.val_transforms.transforms[-2:]
        return scale(to_tensor(image))
    return processor(image, return_tensors="pt", do_resize=False, do_center_crop=False)["pixel_values"][0]


def reframed(processor: Any, image_size: int | None, whole_image: bool) -> Any:
    """Without `whole_image`, a centre crop keeps its share of the image."""
    if not (image_size or whole_image):
        return processor
    *_, usual_height, usual = process(processor, Image.new("RGB", (64, 64))).shape
    height, side = image_size or usual_height, image_size or usual
    if is_timm(processor):
        framing = {"crop_mode": "squash", "crop_pct": 1.0} if whole_image else {}
        return type(processor)(processor.data_config | {"input_size": (3, height, side)} | framing)
    square = {"height": height, "width": side}
    if whole_image and getattr(processor, "crop_pct", None):  # ResNet's and ConvNeXt's cannot be kept from cropping.
        kept = ("image_mean", "image_std", "resample", "rescale_factor", "do_normalize", "do_rescale")
        return ViTImageProcessor(size=square, **{name: getattr(processor, name) for name in kept})
    settings = deepcopy(processor.to_dict())
    for name in ("size", "crop_size"):
        if settings.get(name):
            settings[name] = {edge: round(length * side / usual) for edge, length in settings[name].items() if length}
    return type(processor).from_dict(settings | ({"size": square, "do_center_crop": False} if whole_image else {}))


def require_one_shape(processor: Any, image_size: int | None) -> None:
    wide, tall = (process(processor, Image.new("RGB", size)).shape for size in ((96, 64), (64, 96)))
    if len(wide) != 3 or wide != tall or (image_size and wide[1:] != (image_size, image_size)):
        raise InputError(
            f"{type(processor).__name__} gives images the shapes {list(wide)} and {list(tall)}, and batches need "
            "one. Leave out --no-whole-image, or name another processor with --processor-path"
        )
