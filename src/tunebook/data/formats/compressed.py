"""Compressed data files, which are unpacked once into the cache so that their rows can be read in any order."""

import zipfile
from pathlib import Path

from tunebook.cache import cached_for_file
from tunebook.core.errors import InputError
from tunebook.data.formats.limits import COMPRESSED, DEFLATED, MIB

# With fsspec's names for them.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}


def plain_name(path: Path) -> str:
    return path.stem if path.suffix.lower() in COMPRESSIONS else path.name


def unpacked(path: Path) -> Path:
    """The file itself, or its content under its `plain_name`."""
    import fsspec

    if not (compression := COMPRESSIONS.get(path.suffix.lower())):
        return path
    if path.stem.endswith(".tar") or (compression == "zip" and len(_members(path)) != 1):
        raise InputError(f"{path} is an archive of files. Unpack it, and name the folder")
    if compression == "zip":
        DEFLATED.require(path, _members(path)[0].file_size)

    limit = DEFLATED if compression in ("gzip", "zip") else COMPRESSED

    def write(folder: Path) -> None:
        with path.open("rb") as packed, (folder / path.stem).open("wb") as copy:
            content = fsspec.compression.compr[compression](packed, mode="rb")
            while piece := content.read(MIB):
                limit.require(path, copy.tell() + len(piece))
                copy.write(piece)

    try:
        return cached_for_file("unpacked", path, write) / path.stem
    except KeyError:
        raise InputError(f"reading {path} needs a package: pip install backports.zstd") from None
    except InputError:
        raise
    except Exception as error:  # Each library has its own for a damaged file.
        raise InputError(f"{path} cannot be unpacked into the cache: {error}") from None


def _members(path: Path) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.infolist()
    except zipfile.BadZipFile as error:
        raise InputError(f"{path}: {error}") from None
