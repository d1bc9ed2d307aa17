"""Tells weight files apart without reading hundreds of gigabytes."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from tunebook.cache import cached_for_file
from tunebook.core.files import digest, file_digest

ALWAYS_READ_BYTES, WHOLE_FILE_BYTES = 64 * 2**20, 2**30
BLOCK_BYTES, BLOCKS_PER_TENSOR, WHOLE_TENSOR_BYTES = 2**13, 8, 2**18
LONGEST_HEADER = 10**8  # safetensors' own limit
VERSION = 1


def weights_digest(path: Path) -> str:
    """Of a large file, a node works it out once."""
    if path.stat().st_size <= ALWAYS_READ_BYTES:
        return file_digest(path)

    def write(folder: Path) -> None:
        (folder / "digest").write_text(_digest(path))

    with suppress(OSError):  # The cache may be full or read-only.
        return (cached_for_file(f"weights-{VERSION}", path, write) / "digest").read_text()
    return _digest(path)


def _digest(path: Path) -> str:
    """Beyond a gibibyte it covers the header, all of each small tensor, and blocks spread over each large one."""
    if path.stat().st_size <= WHOLE_FILE_BYTES or path.suffix != ".safetensors":
        return file_digest(path)
    with path.open("rb") as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), LONGEST_HEADER))
        total, data_start = hashlib.sha256(header), file.tell()
        with suppress(ValueError):  # The loader says that the file is damaged.
            spans = sorted(
                entry["data_offsets"] for name, entry in json.loads(header).items() if name != "__metadata__"
            )
            for start, end in spans:
                size, count = (
                    (end - start, 1) if end - start <= WHOLE_TENSOR_BYTES else (BLOCK_BYTES, BLOCKS_PER_TENSOR)
                )
                for number in range(count):
                    offset = start + number * (end - start - size) // max(1, count - 1)
                    total.update(os.pread(file.fileno(), size, data_start + offset))
    return total.hexdigest()[:16]


def released_digest(path: Path) -> str:
    """What early runs have recorded. Its 1,024 samples can miss a whole tensor."""
    size = path.stat().st_size
    if size <= ALWAYS_READ_BYTES:
        return file_digest(path)
    with path.open("rb") as file:
        blocks = [os.pread(file.fileno(), 256, start) for start in range(0, size, size // 1024)]
    return digest(size, hashlib.sha256(b"".join(blocks)).hexdigest())
