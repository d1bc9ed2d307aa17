"""Finds the image or video that a row names."""

import base64
import binascii
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tunebook.core.errors import BadRow
from tunebook.data.formats import pdf_tiff
from tunebook.data.formats.pdf_tiff import DocumentPage
from tunebook.data.images import upright_rgb
from tunebook.data.media import Media, file_of

PAGE_SUFFIX = re.compile(r"(.+\.(?:pdf|tiff?))#page=(\d{1,9})", re.IGNORECASE)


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
