"""Images, pages and videos as files: which are which, and how they are told apart."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from tunebook.data.formats import pdf_tiff
from tunebook.data.formats.pdf_tiff import DocumentPage

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
    *(".heic", ".heif"),
)
STRAY_NAMES = ("thumbs.db", "desktop.ini", "__macosx")

# A file, the bytes of one that a row embeds, or a page of either.
Media = Path | bytes | DocumentPage


def pages_of(media: Media) -> list[Media]:
    """Each page of a PDF or a TIFF, or else the image itself."""
    if isinstance(media, DocumentPage) or not (pages := pdf_tiff.page_count(media)):
        return [media]
    return [DocumentPage(media, number) for number in range(1, pages + 1)]


def file_of(media: Media) -> Path | bytes:
    return media.file if isinstance(media, DocumentPage) else media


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
