"""Functions whose source goes into model cards, so that they prepare an image as `predict` does."""

from typing import Any

import numpy as np
from PIL import Image, ImageOps

IMPORTS = "from typing import Any\n\nimport numpy as np\nfrom PIL import Image, ImageOps\n"


def open_image(path: str, white_level: int | None = None) -> Image.Image:
    """Upright, in 8 bits, and with transparent parts on white."""
    opener: Any = Image.open
    if str(path).lower().endswith((".heic", ".heif")):
        from pillow_heif import HeifImageFile as opener
    with opener(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, np.float32)
        usual, peak = (255, 1023, 4095, 16383, 65535), values.max()
        if image.mode == "F" and peak <= 255 and white_level in (None, *usual):
            white_level = 1 if peak <= 1 else 255
        white_level = white_level or next((level for level in usual if peak <= level + 1), usual[-1])
        image = Image.fromarray(np.rint(values.clip(0, white_level) * (255 / white_level)).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def to_pixels(image: Image.Image, view: dict[str, Any]) -> np.ndarray:
    """[1, 3, height, width]. A `resize` of one number is the length of the short side."""
    size = view["resize"]
    if isinstance(size, int):
        size = [int(size * length / min(image.size)) for length in image.size]
    rounding = round if view["rounds"] else int
    left, top = (rounding((length - kept) / 2) for length, kept in zip(size, view["crop"], strict=True))
    image = image.resize(size, view["resample"]).crop((left, top, left + view["crop"][0], top + view["crop"][1]))
    pixels = (np.asarray(image) / 255 - view["mean"]) / view["std"]
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)
