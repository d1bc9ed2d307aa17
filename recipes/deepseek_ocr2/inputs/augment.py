"""--augment: the faults of a scan. Each comes in half of the samples, and the image keeps its size."""

import io
import math

import numpy as np
from PIL import Image, ImageFilter, ImageStat

MOST_DEGREES, MOST_GROWTH = 2.0, 0.06  # of the short side, which keeps a long line from being squeezed
BLUR_RADIUS = (0.3, 1.0)  # in pixels of an image that fills the model's view
NOISE_DEVIATION = (2.0, 12.0)  # of 255
JPEG_QUALITY = (30, 80)
VIEW_SIDE = 1024
LONGEST_JPEG_SIDE = 65500


def add_scan_faults(image: Image.Image, generator: np.random.Generator, *, may_rotate: bool = True) -> Image.Image:
    rotates, blurs, adds_noise, compresses = generator.random(4) < 0.5
    if rotates and may_rotate:
        most = min(MOST_DEGREES, math.degrees(MOST_GROWTH * min(image.size) / max(image.size)))
        paper = tuple(ImageStat.Stat(image).median)
        # Enlarged to hold it all, since the text names what stands in the corners too.
        turned = image.rotate(generator.uniform(-most, most), Image.Resampling.BICUBIC, expand=True, fillcolor=paper)
        image = turned.resize(image.size)
    if blurs:
        radius = generator.uniform(*BLUR_RADIUS) * max(1, min(image.size) / VIEW_SIDE)
        image = image.filter(ImageFilter.GaussianBlur(radius))
    if adds_noise:
        grain = generator.standard_normal((image.height, image.width, 1), dtype=np.float32)
        noisy = np.asarray(image) + grain * generator.uniform(*NOISE_DEVIATION)
        image = Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8))
    if compresses and max(image.size) <= LONGEST_JPEG_SIDE:
        image.save(encoded := io.BytesIO(), "JPEG", quality=int(generator.integers(*JPEG_QUALITY)))
        image = Image.open(encoded).convert("RGB")
    return image
