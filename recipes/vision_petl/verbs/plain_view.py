"""An image processor as a few numbers, for code that has neither torch nor transformers."""

from typing import Any

import numpy as np
from PIL import Image

from ..model.view import is_timm, process
from .standalone import to_pixels

TOLERANCE = 1  # of 255, on average. torchvision and Pillow round differently when they resize.


def plain_view(processor: Any) -> dict[str, Any] | None:
    """The `view` with which `to_pixels` does what the processor does, if there is one."""
    black, white = (process(processor, Image.new("RGB", (64, 64), name)).double() for name in ("black", "white"))
    crop, std = [black.shape[2], black.shape[1]], 1 / (white - black)[:, 0, 0]
    view = {"crop": crop, "mean": _rounded(-black[:, 0, 0] * std), "std": _rounded(std), "rounds": is_timm(processor)}
    view |= _resizing_of_timm(processor) if is_timm(processor) else _resizing(processor, crop)

    # Noise shows a crop that is one pixel off, and the wrong filter.
    for shape in ((331, 517, 3), (402, 263, 3)):
        image = Image.fromarray(np.random.RandomState(0).randint(256, size=shape, dtype=np.uint8))
        errors = (to_pixels(image, view)[0] - process(processor, image).numpy()) * std[:, None, None].numpy()
        if not 255 * abs(errors).mean() <= TOLERANCE:
            return None
    return view


def _rounded(values: Any) -> list[float]:
    """Short ones lose the noise of fp32. Long ones, such as CLIP's, keep their digits."""
    return [float(f"{value + 0:.{3 if abs(round(value, 3) - value) < 1e-6 else 8}f}") for value in values.tolist()]


def _resizing_of_timm(processor: Any) -> dict[str, Any]:
    first = processor.val_transforms.transforms[0]
    size = first.size if isinstance(first.size, int) else [*first.size][::-1]
    return {"resize": size, "resample": int(getattr(Image.Resampling, first.interpolation.name))}


def _resizing(processor: Any, crop: list[int]) -> dict[str, Any]:
    size, share = processor.to_dict().get("size") or {}, getattr(processor, "crop_pct", None)
    resize: Any = size.get("shortest_edge") or [size.get("width", crop[0]), size.get("height", crop[1])]
    if share and isinstance(resize, int):  # ResNet's and ConvNeXt's, which crop only below 384.
        resize = int(resize / share) if resize < 384 else crop
    return {"resize": resize, "resample": int(getattr(processor, "resample", Image.Resampling.BILINEAR))}
