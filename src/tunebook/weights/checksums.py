"""Tells a whole checkpoint from a damaged one."""

import re
import zlib
from pathlib import Path

from tunebook.core.errors import InputError
from tunebook.core.files import read_json
from tunebook.hardware import ranks
from tunebook.sources.run_files import CHECKPOINT_FILE


def find_damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything. The ranks share the reading, so every rank must call this."""
    try:
        files, problems = read_json(folder / CHECKPOINT_FILE)["files"], []
    except (InputError, KeyError, TypeError):
        files, problems = {}, [f"{CHECKPOINT_FILE} is missing or unreadable"]
    for name in filter(is_own_share, sorted(files)):
        if not (folder / name).is_file():
            problems.append(f"{name} is missing")
        elif checksum(folder / name) != files[name]:
            problems.append(f"{name} does not match its checksum")
    return next((problem for part in ranks.gather(problems) for problem in part), None)


def is_own_share(name: str) -> bool:
    """Whether this rank checks and moves a checkpoint's file. On an unchanged layout, those that it wrote."""
    writer = re.match(r"__(\d+)_", name)
    return (int(writer[1]) if writer else 0) % ranks.world_size() == ranks.rank()


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value
