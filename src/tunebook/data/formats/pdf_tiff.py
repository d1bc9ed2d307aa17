"""Files of several pages: PDFs and TIFFs."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image, ImageSequence

from tunebook.core.errors import BadRow

POINTS_PER_INCH = 72
HEADER_BYTES = 1024  # A PDF may have other bytes before its mark.
TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
SUBFILE_TYPE, THUMBNAIL_OR_MASK = 254, 0b101  # a TIFF tag, and its bits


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
            with _open_pdf(file) as pdf:
                return len(pdf)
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


def tiff_frames(file: Path | bytes) -> tuple[int, ...]:
    """Those that are pages. Scanners store thumbnails as frames too."""
    if isinstance(file, bytes):
        return _tiff_frames.__wrapped__(file)
    return _tiff_frames(file, file.stat().st_size, file.stat().st_ctime_ns)


@lru_cache(maxsize=256)
def _tiff_frames(file: Path | bytes, *_state: int) -> tuple[int, ...]:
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


@contextmanager
def _open_pdf(file: Path | bytes) -> Iterator[Any]:
    import pypdfium2

    try:
        with as_stream(file) as stream, closing(pypdfium2.PdfDocument(stream)) as pdf:
            yield pdf
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise BadRow(f"the PDF {_name(file)} is encrypted. Save a copy without its password") from None
        raise BadRow(f"the PDF {_name(file)} is damaged or incomplete, or has no pages") from None


def pdf_page_size(file: Path | bytes, number: int | None, dpi: float) -> tuple[int, int]:
    with _open_pdf(file) as pdf:
        width, height = pdf.get_page_size(place_of(file, number, len(pdf)))
    scale = dpi / POINTS_PER_INCH
    return math.ceil(width * scale), math.ceil(height * scale)


def draw_pdf_page(file: Path | bytes, number: int | None, dpi: float, most_pixels: int) -> Image.Image:
    with _open_pdf(file) as pdf:
        pdf.init_forms()  # Without this, what was typed into a form is not drawn.
        page = pdf[place_of(file, number, len(pdf))]
        if math.prod(page.get_size()) * (dpi / POINTS_PER_INCH) ** 2 > most_pixels:
            raise Image.DecompressionBombError
        return page.render(scale=dpi / POINTS_PER_INCH).to_pil().convert("RGB")
