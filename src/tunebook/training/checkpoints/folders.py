"""Commits and removes checkpoints' folders. A file that someone else has put into one stays."""

import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunebook.core.files import commit_folder, flush_to_disk, remove_folder
from tunebook.sources.run_files import CHECKPOINT_FILE, is_checkpoint_file


@dataclass(frozen=True)
class Retention:
    """Which checkpoints stay. One that the clock asked for takes no other's place, and goes when there is a newer."""

    newest: int = 0  # 0 keeps all
    by_clock: Collection[int] = ()
    also: Collection[int] = ()

    def kept(self, steps: Sequence[int]) -> set[int]:
        """`steps` are in order."""
        return {*[step for step in steps if step not in self.by_clock][-self.newest :], *steps[-1:], *self.also}


def remove_checkpoint(folder: Path) -> None:
    paths = sorted(folder.glob("*"), key=lambda path: path.name == CHECKPOINT_FILE)
    ours = [path for path in paths if is_checkpoint_file(path.name)]
    if ours == paths and not folder.is_symlink():
        remove_folder(folder)
    for path in ours:
        path.unlink(missing_ok=True)


def commit_checkpoint(partial: Path, folder: Path) -> None:
    remove_checkpoint(folder)
    if not folder.exists():
        commit_folder(partial, folder)
        return
    for path in sorted(partial.iterdir(), key=lambda path: path.name == CHECKPOINT_FILE):
        flush_to_disk(path)
        shutil.move(path, folder / path.name)
    partial.rmdir()
    flush_to_disk(folder)


def set_aside(folder: Path) -> None:
    """A damaged checkpoint goes out of the way, so that pruning cannot prefer it to a good one."""
    aside = folder.with_name(f"damaged-{folder.name}")
    remove_checkpoint(aside)
    aside.mkdir(exist_ok=True)
    for path in folder.iterdir():
        if is_checkpoint_file(path.name):
            shutil.move(path, aside / path.name)
    remove_checkpoint(folder)
