"""Decodes users' images."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tunebook.core.errors import BadRow
from tunebook.data.formats import pdf_tiff
from tunebook.data.formats.pdf_tiff import DocumentPage
from tunebook.data.media import Media, file_of

MAX_PIXELS = 150_000_000  # an A3 page at 600 dpi has 70 million
DEFAULT_DPI = 144.0
HEIC_MARK = re.compile(rb"....ftyp(hei|hev|mif1|msf1)(?!.{0,24}avif)", re.DOTALL)
OTHER_KINDS = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "an office document or an archive",
    rb"....ftyp": "a video",
    rb".{128}DICM": "a DICOM file",
    rb".*<svg": "an SVG drawing",
    rb"\xff\x0a|....JXL ": "a JPEG XL image",
    rb"\x93NUMPY": "a NumPy array",
    rb"AT&TFORM": "a DjVu document",
    rb"II\*\0|MM\0\*": "a TIFF with unusual samples, or a camera's raw file",
    rb"version https://git-lfs": "only a Git LFS pointer (run `git lfs pull`)",
}
USUAL_WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)
QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height


@contextmanager
def _naming_faults(media: Media) -> Iterator[tuple[Path | bytes, int | None, bytes]]:
    """Yields the file, the page and the file's first bytes."""
    file, name = file_of(media), "in the row" if isinstance(media, bytes) else media
    try:
        start = pdf_tiff.first_bytes(file)
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield file, media.number if isinstance(media, DocumentPage) else None, start
    except Image.DecompressionBombError:
        advice = ". Lower --dpi" * pdf_tiff.is_pdf(start)
        raise BadRow(f"the image {name} has more than the limit of {MAX_PIXELS:,} pixels{advice}") from None
    except Image.UnidentifiedImageError:
        if kind := next((kind for mark, kind in OTHER_KINDS.items() if re.match(mark, start[:256], re.DOTALL)), None):
            raise BadRow(f"the image {name} is {kind}, which is not read here. Convert it to PNG or JPEG") from None
        raise BadRow(f"the image {name} is broken, or not in a known format") from None
    except FileNotFoundError:
        raise BadRow(f"the image {name} does not exist") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise BadRow(f"the image {name} is broken: {str(error).strip()}") from None


@contextmanager
def _open(file: Path | bytes, page: int | None, start: bytes) -> Iterator[Image.Image]:
    opener: Any = Image.open
    if HEIC_MARK.match(start):
        from pillow_heif import HeifImageFile as opener  # Its plugin would change Pillow for the whole process.

    with pdf_tiff.as_stream(file) as stream, opener(stream) as image:
        if image.format == "TIFF":
            frames = pdf_tiff.tiff_frames(file)
            image.seek(frames[pdf_tiff.place_of(file, page, len(frames))])
        _require_size(image.size)
        yield image


def _require_size(size: tuple[int, int]) -> tuple[int, int]:
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError
    return size


def _is_turned(image: Image.Image) -> bool:
    # Asking a PNG without an EXIF header would decode it.
    has_exif = image.format != "PNG" or "exif" in image.info
    return has_exif and image.getexif().get(ExifTags.Base.Orientation) in QUARTER_TURNS


def _square_pixel_size(image: Image.Image) -> tuple[int, int]:
    """An ordinary fax has half as many rows to the inch as columns. A TIFF's size is upright, but its `dpi` is not."""
    across, down = image.info.get("dpi", (1, 1)) if image.format == "TIFF" and image.mode == "1" else (1, 1)
    if not 1.5 * down < across < 2.5 * down:
        return image.size
    if _is_turned(image):
        return round(image.width * across / down), image.height
    return image.width, round(image.height * across / down)


def image_size(media: Media, *, dpi: float = DEFAULT_DPI, square_pixels: bool = False) -> tuple[int, int]:
    """Width and height once upright, from the header alone."""
    with _naming_faults(media) as (file, page, start):
        if pdf_tiff.is_pdf(start):
            return _require_size(pdf_tiff.pdf_page_size(file, page, dpi))
        with _open(file, page, start) as image:
            width, height = _square_pixel_size(image) if square_pixels else image.size
            return (height, width) if image.format != "TIFF" and _is_turned(image) else (width, height)


def deep_peak(media: Media) -> int | None:
    """The highest value in a grey image of 16 or 32 bits. None for any other, and for a broken one."""
    with suppress(BadRow), _naming_faults(media) as (file, page, start):
        if not pdf_tiff.is_pdf(start):
            with _open(file, page, start) as image:
                return int(np.asarray(image).max()) if image.mode.startswith("I") else None
    return None


def white_level_of(peak: float) -> int:
    """Cameras and scanners often store 8, 10, 12 or 14 bits in a file of 16. Some scale to 4096, not 4095."""
    return next((level for level in USUAL_WHITE_LEVELS if peak <= level + 1), USUAL_WHITE_LEVELS[-1])


def load_image(
    media: Media | Image.Image, *, white_level: int | None = None, dpi: float = DEFAULT_DPI, square_pixels: bool = False
) -> Image.Image:
    """`white_level` is the value of white in a grey image of more than 8 bits (default: by its own highest value).

    A PDF's page is drawn at `dpi`. `square_pixels` stretches a fax to its true shape, after which coordinates in the
    file's pixels no longer fit.
    """
    if isinstance(media, Image.Image):
        return upright_rgb(media, white_level)
    with _naming_faults(media) as (file, page, start):
        if pdf_tiff.is_pdf(start):
            return pdf_tiff.draw_pdf_page(file, page, dpi, MAX_PIXELS)
        with _open(file, page, start) as image:
            _require_bright_colours(image)
            size = _square_pixel_size(image) if square_pixels else image.size
            return upright_rgb(image if size == image.size else image.resize(size), white_level)


def _require_bright_colours(image: Any) -> None:
    """Pillow keeps only the upper 8 of a colour's 16 bits, which leaves 16 shades of black of a 12-bit scan."""
    is_deep = image.mode in ("RGB", "RGBA") and any(
        ";16" in str(tile[3]) and "BGR" not in str(tile[3]) for tile in image.tile
    )
    if is_deep and 0 < max(highest for _, highest in image.getextrema()[:3]) <= 64:
        raise BadRow("its image has colours of 16 bits, but uses at most 14, and would be dark. Scale it to 8 bits")


def upright_rgb(image: Image.Image, white_level: int | None = None) -> Image.Image:
    """8-bit RGB with the EXIF rotation applied and transparent parts laid on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image, white_level)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_eight_bits(image: Image.Image, white_level: int | None) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values = np.asarray(image, dtype=np.float32)
    peak = float(values.max())
    if image.mode == "F" and peak <= 255 and white_level in (None, *USUAL_WHITE_LEVELS):
        white = 1 if peak <= 1 else 255
    elif white_level:
        if np.mean(values > 2 * white_level) > 0.5:
            raise BadRow(f"most of its image is far above the --white-level {white_level}, so it would be blank")
        values, white = values.clip(0, white_level), white_level
    else:
        white = 255 if image.mode == "F" else white_level_of(peak)
        values[values == white + 1] = white
    if not 0 <= values.min() <= values.max() <= white:
        raise BadRow(f"its image has values outside 0 to {white}. Scale them to that range, or to 8 bits")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
