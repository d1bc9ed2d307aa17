"""Compressed data files, which are unpacked once into the cache so that their rows can be read in any order."""

import lzma
import shutil
import zipfile
import zlib
from pathlib import Path

from tunebook.cache import cached_for_file
from tunebook.core.errors import InputError

# With fsspec's names for them.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}


def plain_name(path: Path) -> str:
    return path.stem if path.suffix.lower() in COMPRESSIONS else path.name


def unpacked(path: Path) -> Path:
    """The file itself, or its content under its `plain_name`."""
    import fsspec

    if not (compression := COMPRESSIONS.get(path.suffix.lower())):
        return path
    if path.stem.endswith(".tar") or (compression == "zip" and _count_members(path) != 1):
        raise InputError(f"{path} is an archive of files. Unpack it, and name the folder")

    def write(folder: Path) -> None:
        with path.open("rb") as packed, (folder / path.stem).open("wb") as copy:
            shutil.copyfileobj(fsspec.compression.compr[compression](packed, mode="rb"), copy)

    try:
        return cached_for_file("unpacked", path, write) / path.stem
    except KeyError:
        raise InputError(f"reading {path} needs a package: pip install backports.zstd") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} cannot be unpacked into the cache: {error}") from None


def _count_members(path: Path) -> int:
    try:
        with zipfile.ZipFile(path) as archive:
            return len(archive.namelist())
    except zipfile.BadZipFile as error:
        raise InputError(f"{path}: {error}") from None
