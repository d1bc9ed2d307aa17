"""Tells a whole checkpoint from a damaged one."""

import zlib
from pathlib import Path

from tunebook.core.errors import InputError
from tunebook.core.files import read_json
from tunebook.core.hardware import ranks
from tunebook.core.sources.run_files import CHECKPOINT_FILE


def find_damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything. The ranks share the reading, so every rank must call this."""
    try:
        files, problems = read_json(folder / CHECKPOINT_FILE)["files"], []
    except (InputError, KeyError, TypeError):
        files, problems = {}, [f"{CHECKPOINT_FILE} is missing or unreadable"]
    for name in sorted(files)[ranks.rank() :: ranks.world_size()]:
        if not (folder / name).is_file():
            problems.append(f"{name} is missing")
        elif checksum(folder / name) != files[name]:
            problems.append(f"{name} does not match its checksum")
    return next((problem for part in ranks.gather(problems) for problem in part), None)


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value
