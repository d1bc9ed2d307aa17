"""The folder for downloads and computed results. Anything in it can be made again."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from tunebook.core.files import digest, new_folder


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunebook"
    return Path(os.environ.get("TUNEBOOK_CACHE") or default)


def write_once(folder: Path, write: Callable[[Path], None]) -> None:
    """Makes the folder unless it exists. Of the processes that share it, one writes and the others wait."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if not folder.exists():
            with new_folder(folder) as partial:
                write(partial)


def cached_folder(kind: str, key: str, write: Callable[[Path], None]) -> Path:
    """A folder in the cache, which `write` fills unless it is there."""
    folder = cache_folder() / kind / key
    write_once(folder, write)
    return folder


def cached_for_file(kind: str, path: Path, write: Callable[[Path], None]) -> Path:
    """A `cached_folder` for the file as it is now. Those of its earlier states are removed."""
    state = path.stat()
    key = digest(state.st_size, state.st_mtime_ns, state.st_ctime_ns)
    folder = cached_folder(f"{kind}/{digest(path.resolve())}", key, write)
    for earlier in set(folder.parent.glob("[!.]*")) - {folder}:
        shutil.rmtree(earlier, ignore_errors=True)
    return folder
