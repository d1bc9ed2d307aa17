"""Files of several pages: PDFs and TIFFs."""

import io
import math
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from PIL import Image, ImageSequence

from tunebook.core.errors import BadRow
from tunebook.data.formats.pdf_process import call_pdfium

POINTS_PER_INCH = 72
BYTES_PER_PIXEL = 8  # of a drawn page and its copy
HEADER_BYTES = 1024  # A PDF may have other bytes before its mark.
MOST_TEXT = 2**15  # characters of a text layer
TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
SUBFILE_TYPE, THUMBNAIL_OR_MASK = 254, 0b101  # a TIFF tag, and its bits

Found = TypeVar("Found")


@dataclass(frozen=True)
class DocumentPage:
    file: Path | bytes
    number: int  # from 1

    def __str__(self) -> str:
        return f"{self.file if isinstance(self.file, Path) else 'in the row'}#page={self.number}"


def as_stream(file: Path | bytes) -> BinaryIO:
    return file.open("rb") if isinstance(file, Path) else io.BytesIO(file)


def first_bytes(file: Path | bytes) -> bytes:
    with as_stream(file) as stream:
        return stream.read(HEADER_BYTES)


def is_pdf(start: bytes) -> bool:
    return b"%PDF-" in start and b"\0" not in start.partition(b"%PDF-")[0]  # An image's metadata may quote the mark.


def page_count(file: Path | bytes) -> int | None:
    """Of a PDF, or of a TIFF that has several. None for any other file. Raises `BadRow` for a damaged one."""
    try:
        start = first_bytes(file)
        if is_pdf(start):
            return _remembering(_pdf_pages, file)
        frames = tiff_frames(file) if start.startswith(TIFF_MARKS) else ()
    except OSError as error:
        raise BadRow(f"the file {_name(file)} cannot be read: {error.strerror or error}") from None
    return len(frames) if len(frames) > 1 else None


def place_of(file: Path | bytes, number: int | None, pages: int) -> int:
    """From 0. A file of one page needs no number."""
    if number is None and pages > 1:
        raise BadRow(f"the file {_name(file)} has {pages} pages. Name one in the field `page`, or as FILE#page=1")
    if not 1 <= (1 if number is None else number) <= pages:
        raise BadRow(f"the file {_name(file)} has no page {number}: its pages count from 1 to {pages}")
    return (number or 1) - 1


def _name(file: Path | bytes) -> object:
    return file if isinstance(file, Path) else "in the row"


def _remembering(count: Callable[[Path | bytes], Found], file: Path | bytes) -> Found:
    """Every page asks for the count, which takes the longer the more pages there are."""
    return (
        count(file) if isinstance(file, bytes) else _of_file(count, file, file.stat().st_size, file.stat().st_ctime_ns)
    )


@lru_cache(maxsize=256)
def _of_file(count: Callable[[Path], Any], file: Path, *_state: int) -> Any:
    return count(file)


def _pdf_pages(file: Path | bytes) -> int:
    return int(call_pdfium("count_pages", file))


def tiff_frames(file: Path | bytes) -> tuple[int, ...]:
    """Those that are pages. Scanners store thumbnails as frames too."""
    return _remembering(_tiff_frames, file)


def _tiff_frames(file: Path | bytes) -> tuple[int, ...]:
    try:
        with warnings.catch_warnings(action="ignore"), as_stream(file) as stream:
            # Of a file that ends in a page's directory, Pillow would give the pages before it, and only warn.
            warnings.filterwarnings("error", "Corrupt EXIF|Truncated File")
            with Image.open(stream) as image:
                kinds = [frame.getexif().get(SUBFILE_TYPE, 0) for frame in ImageSequence.Iterator(image)]
    except (Image.UnidentifiedImageError, Image.DecompressionBombError):
        return (0,)  # Loading it says what is wrong.
    except (TypeError, ValueError, SyntaxError, KeyError, UserWarning) as error:
        raise BadRow(f"the TIFF {_name(file)} is damaged: {error}") from None
    return tuple(frame for frame, kind in enumerate(kinds) if not kind & THUMBNAIL_OR_MASK) or (0,)


def pdf_page_size(file: Path | bytes, number: int | None, dpi: float) -> tuple[int, int]:
    width, height = call_pdfium("page_size", file, _pdf_place(file, number))
    scale = dpi / POINTS_PER_INCH
    return math.ceil(width * scale), math.ceil(height * scale)


def check_pdf_page(file: Path | bytes, number: int | None) -> None:
    """Raises the `BadRow` that drawing would, if the page cannot be drawn as a viewer shows it."""
    call_pdfium("check_page", file, _pdf_place(file, number))


def draw_pdf_page(file: Path | bytes, number: int | None, dpi: float, most_pixels: int) -> Image.Image:
    if (area := math.prod(pdf_page_size(file, number, dpi))) > most_pixels:
        raise Image.DecompressionBombError
    size, pixels, mode, stride = call_pdfium(
        "draw_page", file, (number or 1) - 1, dpi / POINTS_PER_INCH, more_bytes=BYTES_PER_PIXEL * area
    )
    return Image.frombytes("RGB", size, pixels, "raw", mode, stride)


def file_and_page(media: Path | bytes | DocumentPage) -> dict[str, object]:
    """For a prediction."""
    return {"file": media.file, "page": media.number} if isinstance(media, DocumentPage) else {"file": media, "page": 1}


def text_layer(media: Path | bytes | DocumentPage) -> str:
    """Of a PDF's page, as running text. It is empty for any other image, and may be incomplete or wrong."""
    file, number = (media.file, media.number) if isinstance(media, DocumentPage) else (media, 1)
    with suppress(BadRow, OSError):  # Drawing it reports any fault.
        if is_pdf(first_bytes(file)):
            # PDFium marks a hyphen at the end of a line with one of these.
            return " ".join(re.sub("[\x02\ufffe]", "", call_pdfium("page_text", file, number - 1, MOST_TEXT)).split())
    return ""


def _pdf_place(file: Path | bytes, number: int | None) -> int:
    return place_of(file, number, _remembering(_pdf_pages, file))
