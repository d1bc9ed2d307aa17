"""Finds and decodes users' images."""

import base64
import binascii
import hashlib
import io
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tunebook.core.errors import BadRow
from tunebook.data.formats import pdf_tiff
from tunebook.data.formats.pdf_tiff import DocumentPage

MAX_PIXELS = 150_000_000  # an A3 page at 600 dpi has 70 million
DEFAULT_DPI = 144.0
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
    *(".heic", ".heif"),
)
HEIC_MARK = re.compile(rb"....ftyp(hei|hev|mif1|msf1)(?!.{0,24}avif)", re.DOTALL)
STRAY_NAMES = ("thumbs.db", "desktop.ini", "__macosx")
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
PAGE_SUFFIX = re.compile(r"(.+\.(?:pdf|tiff?))#page=(\d{1,9})", re.IGNORECASE)

# A file, the bytes of one that a row embeds, or a page of either.
Media = Path | bytes | DocumentPage


class MissingMedia(BadRow):
    pass


_missing_allowed = ContextVar("missing_allowed", default=False)


@contextmanager
def allowing_missing_media() -> Iterator[None]:
    """Inside, `find_media` leaves it to the loading of a file to find that it is gone."""
    token = _missing_allowed.set(True)
    try:
        yield
    finally:
        _missing_allowed.reset(token)


_sought: ContextVar[set[Path] | None] = ContextVar("sought", default=None)


@contextmanager
def noting_media_files() -> Iterator[set[Path]]:
    """Yields the set of those that `find_media` looks for, whether they are there or not."""
    token = _sought.set(paths := set[Path]())
    try:
        yield paths
    finally:
        _sought.reset(token)


def find_media(value: Any, folder: Path, kind: str = "image") -> Media:
    """Resolves a path, a data URI, or a Hugging Face `{"bytes", "path"}` value. URLs are refused, never fetched.

    A page of a PDF or a TIFF is `a.pdf#page=2`, or such a value with a `page`. Python's paths, images, arrays and
    open files serve too.
    """
    if isinstance(value, DocumentPage):
        return value
    value = value if isinstance(value, str | dict) else _from_python(value)
    if isinstance(value, Image.Image):
        # Deep images stay so, since their white level is the caller's.
        kept = ImageOps.exif_transpose(value) if value.mode.startswith("I;16") else upright_rgb(value)
        kept.save(encoded := io.BytesIO(), "PNG", compress_level=1)
        return encoded.getvalue()
    page = None
    if isinstance(value, dict):
        value, page = value.get("bytes") or value.get("path") or value.get("url"), value.get("page")
        value = _from_python(value)
    if isinstance(value, str) and kind == "image" and (named := PAGE_SUFFIX.fullmatch(value.strip())):
        value, page = named.groups()
    file = _find_file(value, folder, kind)
    return with_page(file, page) if kind == "image" else file


def _from_python(value: Any) -> Any:
    if isinstance(value, os.PathLike | bytearray):
        return bytes(value) if isinstance(value, bytearray) else os.fspath(value)
    if hasattr(value, "read"):
        if isinstance(value, io.TextIOBase):
            raise BadRow("an image's file must be opened as binary, with the mode rb")
        if getattr(value, "seekable", bool)():
            value.seek(0)  # It may just have been written, or read.
        return value.read()
    return (
        _from_array(np.asarray(value.cpu() if hasattr(value, "cpu") else value)) if hasattr(value, "shape") else value
    )


def _from_array(pixels: np.ndarray) -> Image.Image:
    """[H, W], [H, W, C] or torch's [C, H, W], in RGB order."""
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4) and pixels.shape[0] in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if (
        pixels.ndim < 2
        or pixels.shape[2:] not in ((), (3,), (4,))
        or not pixels.size
        or pixels.dtype.kind not in "buif"
    ):
        raise BadRow(f"an array of the shape {pixels.shape} is no image. Give several images as a list")
    if pixels.dtype == np.uint16 and pixels.ndim == 2:
        return Image.fromarray(pixels)
    white = 1 if pixels.dtype.kind in "bf" and pixels.max() <= 1 else 255
    if not 0 <= pixels.min() <= pixels.max() <= white or (white == 255 and (pixels % 1).any() and pixels.max() < 8):
        raise BadRow("an image's array must hold values from 0 to 255, or floats from 0 to 1. Do not normalise it")
    return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))


def with_page(media: Media, page: Any) -> Media:
    """That page of a PDF or of a TIFF with several. Any other image comes back as it is."""
    if page in (None, "") or isinstance(media, DocumentPage):
        return media
    try:
        pages = pdf_tiff.page_count(media)
    except BadRow:
        if _missing_allowed.get():
            return media  # Loading it raises the same.
        raise
    if pages is None:
        return media
    if not (number := re.fullmatch(r"(\d{1,9})(\.0)?", str(page).strip())):  # Spreadsheets write 2.0.
        raise BadRow(f"its page must be a whole number from 1, not {page!r:.40}")
    if not _missing_allowed.get():
        pdf_tiff.place_of(media, int(number[1]), pages)
    return DocumentPage(media, int(number[1]))


def require_one_page(media: Media) -> None:
    """So that a PDF without its page, or a page that cannot be drawn in full, shows before step 1."""
    file = file_of(media)
    is_pdf = isinstance(file, Path) and file.suffix.lower() == ".pdf"
    if not _missing_allowed.get() and is_pdf and pdf_tiff.page_count(file):
        pdf_tiff.check_pdf_page(file, media.number if isinstance(media, DocumentPage) else None)


def pages_of(media: Media) -> list[Media]:
    """Each page of a PDF or a TIFF, or else the image itself."""
    if isinstance(media, DocumentPage) or not (pages := pdf_tiff.page_count(media)):
        return [media]
    return [DocumentPage(media, number) for number in range(1, pages + 1)]


def file_of(media: Media) -> Path | bytes:
    return media.file if isinstance(media, DocumentPage) else media


def _find_file(value: Any, folder: Path, kind: str) -> Path | bytes:
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value.strip():
        raise BadRow(f"expected the path of an {kind} file, not {value!r:.40}")
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(",")[2])
        except (binascii.Error, ValueError):
            raise BadRow(f"the {kind}'s data URI is not valid base64") from None
    name = value.removeprefix("file://")
    if re.match(r"[A-Za-z][\w+.-]+://", name):
        raise BadRow(f"the {kind} {name} is remote. Nothing is fetched: download it and give its path")

    tidy = name.strip().replace("\\", "/")
    # macOS and other systems disagree on whether accents in names are composed.
    forms = () if tidy.isascii() else (unicodedata.normalize(form, tidy) for form in ("NFC", "NFD"))
    for spelling in dict.fromkeys((name, tidy, *forms)):
        try:
            path = folder / (Path(spelling).expanduser() if spelling.startswith("~") else spelling)
            if (noted := _sought.get()) is not None:
                noted.add(path)
            if path.is_file():
                return path
        except (OSError, RuntimeError):
            break
    if _missing_allowed.get():
        return folder / tidy
    raise MissingMedia(f"the {kind} {folder / tidy!s:.300} does not exist (relative paths start at --data-dir)")


def media_digest(media: Media) -> str:
    if isinstance(media, DocumentPage):
        return hashlib.sha256(f"{media_digest(media.file)} {media.number}".encode()).hexdigest()
    if isinstance(media, Path):
        if not media.exists():
            return "missing"
        status = media.stat()
        return _file_digest(media, status.st_ino, status.st_size, status.st_ctime_ns)
    return hashlib.sha256(media).hexdigest()


@lru_cache(maxsize=2**16)
def _file_digest(path: Path, *_state: int) -> str:
    """Remembered, since a feature cache asks in every epoch, and videos are large."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_stray(path: Path) -> bool:
    """Whether an operating system left this file or folder behind."""
    return path.name.startswith(".") or path.name.lower() in STRAY_NAMES


def files_under(folder: Path) -> Iterator[Path]:
    """All files at any depth, in a fixed order, without stray ones."""
    for path in sorted(folder.iterdir()):
        if not is_stray(path):
            yield from files_under(path) if path.is_dir() else [path]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_document(path: Path) -> bool:
    return is_image(path) or path.suffix.lower() == ".pdf"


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
