"""Reads the archive that LUKE's authors publish, or its unpacked folder. Nothing is extracted under its own name."""

import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from tunebook import InputError

METADATA, WEIGHTS = "metadata.json", "pytorch_model.bin"
VOCABULARIES = ("entity_vocab.jsonl", "entity_vocab.tsv")
MAX_UNPACKED_BYTES = 32 * 2**30  # luke-large unpacks to about 2 GiB


def is_archive(path: Path) -> bool:
    return path.is_file() or ((path / METADATA).is_file() and not (path / "config.json").is_file())


@contextmanager
def open_members(path: Path, names: Collection[str]) -> Iterator[dict[str, IO[bytes]]]:
    """Those of the named files that are there, at any depth of an archive."""
    with ExitStack() as stack:
        if path.is_dir():
            yield {name: stack.enter_context((path / name).open("rb")) for name in names if (path / name).is_file()}
            return
        files: dict[str, IO[bytes]] = {}
        try:
            with tarfile.open(path) as archive:
                for member in _checked_members(archive, path):
                    name = PurePosixPath(member.name).name
                    if name in names and (content := archive.extractfile(member)):
                        if name in files:
                            raise InputError(f"{path} holds {name} twice")
                        files[name] = stack.enter_context(tempfile.TemporaryFile())
                        shutil.copyfileobj(content, files[name])
                        files[name].seek(0)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise InputError(f"{path} is not a readable .tar.gz archive ({str(error).splitlines()[0]})") from None
        yield files


def _checked_members(archive: tarfile.TarFile, path: Path) -> Iterator[tarfile.TarInfo]:
    size = 0
    for member in archive:
        name = PurePosixPath(member.name)
        if name.is_absolute() or ".." in name.parts or not (member.isfile() or member.isdir()):
            raise InputError(f"{path} is unsafe: {member.name} is a link, a device, or a path that leaves the folder")
        size += member.size
        if size > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GiB")
        yield member
