"""What a run remembers of its data, so that its samples keep their places when a broken picture is deleted or mended.

Recipes open their data without naming the run, so the run makes its memory the current one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunebook.core.console import log
from tunebook.core.errors import first_few
from tunebook.core.files import digest

LONGEST_KEPT_TEXT = 255  # enough for a label, which is a folder's name
MOST_FAILED = 1000

Row = dict[str, Any]


@dataclass
class DataMemory:
    # By the rows' fingerprint: the rows that were bad from the start.
    left_out: dict[str, list[int]] = field(default_factory=dict)
    # By the same: a folder's name, and its pictures, each with its size, its row's digest and the start of its row.
    folders: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    # The messages of rows that failed to load.
    failed: list[str] = field(default_factory=list)
    # By the records' fingerprint and the ratio: those that were split off.
    validation: dict[str, list[int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.opened: set[str] = set()  # by this job
        self.validation_places: list[str] = []
        self.none_left_out = False  # for a run that has no record, but could not have begun with a bad row


_current: ContextVar[DataMemory | None] = ContextVar("memory", default=None)


@contextmanager
def remembering(memory: DataMemory) -> Iterator[None]:
    token = _current.set(memory)
    try:
        yield
    finally:
        _current.reset(token)


def note_failed(problems: Iterable[str]) -> None:
    if memory := _current.get():
        memory.failed = [*dict.fromkeys([*memory.failed, *problems])][-MOST_FAILED:]


def validation_rows(
    fingerprint: str, ratio: float, choose: Callable[[], list[int]], where: Callable[[int], str]
) -> list[int]:
    """Chosen once for a run, since the groups depend on pictures that may go."""
    memory, key = _current.get() or DataMemory(), f"{fingerprint} {ratio}"
    if key not in memory.validation:
        memory.validation[key] = choose()
    memory.validation_places = [*map(where, memory.validation[key])]
    return memory.validation[key]


def rows_to_leave_out(fingerprint: str, bad: Iterable[int], only_missing: Iterable[int]) -> list[int]:
    """A row whose picture has gone since the run began stays, and is skipped when its turn comes."""
    memory = _current.get()
    if memory is None:
        return sorted(bad)
    memory.opened.add(fingerprint)
    earlier = memory.left_out.get(fingerprint, [] if memory.none_left_out else None)
    memory.left_out[fingerprint] = sorted(bad if earlier is None else {*earlier, *set(bad) - set(only_missing)})
    if mended := set(earlier or ()) - set(bad):
        log.warning("%d row(s) that were bad when this run began are still left out", len(mended))
    return memory.left_out[fingerprint]


def as_first_listed(root: Path, rows: Sequence[Row]) -> tuple[list[Row], str]:
    """The rows of a folder's pictures and their fingerprint: those that the run began with, if some have only gone."""
    images = [Path(row["image"]) for row in rows]
    # The same wherever the folder lies, so that a run resumes after a move.
    content = [
        (image.name, image.stat().st_size if image.exists() else 0, {**row, "image": None})
        for image, row in zip(images, rows, strict=True)
    ]
    fingerprint, memory = digest(content), _current.get()
    if memory is None or fingerprint in memory.folders or not all(image.is_relative_to(root) for image in images):
        return [*rows], fingerprint

    names = [image.relative_to(root).as_posix() for image in images]
    now = {name: (size, digest(row), _shortened(row)) for name, (_, size, row) in zip(names, content, strict=True)}
    for earlier, (folder_name, pictures) in memory.folders.items():
        if folder_name != root.name or not all(pictures.get(name, [0, 0])[1] == now[name][1] for name in now):
            continue
        resized = [name for name in now if now[name][0] != pictures[name][0]]
        if all(any(f"{name} " in problem for problem in memory.failed) for name in resized):
            if resized:
                log.info("these broken images have been replaced: %s", first_few(resized))
            present = dict(zip(names, rows, strict=True))
            return [present.get(name, pictures[name][2] | {"image": str(root / name)}) for name in pictures], earlier
    memory.folders[fingerprint] = root.name, now
    return [*rows], fingerprint


def _shortened(row: Row) -> Row:
    return {key: value[:LONGEST_KEPT_TEXT] if isinstance(value, str) else value for key, value in row.items()}
