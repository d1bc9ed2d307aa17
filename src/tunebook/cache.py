"""The folder for downloads and computed results. Anything in it can be made again.

An entry is a file or a folder in the folder of its kind. A ledger has each entry's last use, its size, and the leases
that hold it. Nothing else is counted or removed, since TUNEBOOK_CACHE may name a folder with other things in it.
"""

import fcntl
import functools
import json
import math
import os
import re
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from tunebook.core.errors import InputError, log
from tunebook.core.files import digest, new_folder, partial_path

GIB = 2**30
LARGEST_DEFAULT_LIMIT = 500 * GIB  # two copies of a model of 100 billion parameters
BOOKS = ".ledger"
# An entry with such a name is tunebook's, even if the ledger has lost it or is younger.
OWN_KINDS = re.compile(
    r"downloads|tables|unpacked|windows|features|costs|surveys|near-duplicates|rows-\d+-.+|weights-\d+"
)
OWN_NAMES = re.compile(r"[0-9a-f]{16}(-[0-9a-f]{16})?")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunebook"
    return Path(os.environ.get("TUNEBOOK_CACHE") or default)


def write_once(folder: Path, write: Callable[[Path], None]) -> None:
    """Makes the folder unless it exists. Of the processes that share it, one writes and the others wait."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(_lock_path(folder)):
        if not folder.exists():
            with new_folder(folder) as partial:
                write(partial)


def cached_folder(kind: str, key: str, write: Callable[[Path], None]) -> Path:
    """A folder in the cache, which `write` fills unless it is there. It stays for as long as this process runs."""
    folder = keep(cache_folder() / kind / key)
    is_new = not folder.exists()
    write_once(folder, write)
    if is_new:
        note_written(folder)
    return folder


def cached_for_file(kind: str, path: Path, write: Callable[[Path], None]) -> Path:
    """A `cached_folder` for the file as it is now. Those of its earlier states are removed."""
    state, name = path.stat(), digest(path.resolve())
    folder = cached_folder(kind, f"{name}-{digest(state.st_size, state.st_mtime_ns, state.st_ctime_ns)}", write)
    if earlier := set(folder.parent.glob(f"{name}-*")) - {folder}:
        with suppress(OSError), _open_ledger() as ledger:
            _forget_ended_leases(ledger)
            for entry in map(_entry_of, earlier):
                if entry in ledger and set(ledger[entry].leases) <= {_process_lease(cache_folder()).name}:
                    _remove(entry, ledger)
    return folder


class Lease:
    """Keeps entries from being removed, until it is collected or its process ends, even by a kill."""

    def __init__(self) -> None:
        self.name, self._is_locked = f"{os.urandom(8).hex()}.lease", False

    def hold(self, path: Path) -> Path:
        """Counts as a use of the entry, which need not exist yet."""
        with suppress(OSError), _open_ledger() as ledger:  # The cache may be full or read-only.
            if not self._is_locked:
                descriptor = os.open(cache_folder() / BOOKS / self.name, os.O_CREAT | os.O_WRONLY, 0o666)
                weakref.finalize(self, os.close, descriptor)
                with suppress(OSError):  # Without locks, `_has_ended` never says yes.
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                self._is_locked = True
            record = ledger.setdefault(_entry_of(path), _Record(0))
            if record.used < time.time() - 60:  # once for a job, and not for each of its ranks
                _forget_ended_leases(ledger)
            record.used, record.leases = time.time(), [*{*record.leases, self.name}]
        return path


@functools.cache
def _process_lease(_folder: Path) -> Lease:
    return Lease()


def keep(path: Path) -> Path:
    """Holds a place in the cache for as long as this process runs."""
    return _process_lease(cache_folder()).hold(path)


def note_written(path: Path) -> None:
    """After an entry was written or has grown. Others are removed if the cache is now too large."""
    with suppress(OSError), _open_ledger() as ledger:
        record = ledger.setdefault(_entry_of(path), _Record(time.time()))
        record.size = None
        _evict(ledger, 0)


def make_room(needed_bytes: int, *, kind: str = "", kind_limit: float = math.inf) -> float:
    """Removes what no job holds, least recently used first, until so much more fits. Returns how much more fits.

    The entries of `kind` also stay within a limit of their own.
    """
    with suppress(OSError), _open_ledger() as ledger:
        return min(_evict(ledger, needed_bytes, kind, kind_limit), _evict(ledger, needed_bytes))
    return 0


@dataclass
class _Record:
    used: float
    size: int | None = None  # until it is measured
    leases: list[str] = field(default_factory=list)


_Ledger = dict[str, _Record]  # by "kind/name"


def _entry_of(path: Path) -> str:
    return "/".join(path.relative_to(cache_folder()).parts[:2])


def _lock_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


@contextmanager
def _open_ledger() -> Iterator[_Ledger]:
    """One process at a time has it."""
    path = cache_folder() / BOOKS / "entries.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(_lock_path(path)):
        ledger: _Ledger = {}
        with suppress(FileNotFoundError, ValueError):
            ledger = {entry: _Record(**record) for entry, record in json.loads(path.read_bytes()).items()}
        yield ledger
        partial_path(path).write_text(json.dumps({entry: vars(record) for entry, record in ledger.items()}))
        partial_path(path).replace(path)


def _forget_ended_leases(ledger: _Ledger) -> None:
    running = set()
    for lease in (cache_folder() / BOOKS).glob("*.lease"):
        if _has_ended(lease):
            lease.unlink()
        else:
            running.add(lease.name)
    for record in ledger.values():
        if not running.issuperset(record.leases):  # Its job may have added to it, as --pre-command does.
            record.size, record.leases = None, [*running.intersection(record.leases)]


def _has_ended(lease: Path) -> bool:
    with suppress(OSError), lease.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def _evict(ledger: _Ledger, needed_bytes: int, kind: str = "", limit: float | None = None) -> float:
    """Returns the room that is left."""
    _take_stock(ledger)
    sizes = {entry: record.size or 0 for entry, record in ledger.items() if not kind or entry.startswith(f"{kind}/")}
    total = sum(sizes.values())
    room = (_limit_bytes(total) if limit is None else limit) - total
    for entry in sorted(sizes, key=lambda entry: ledger[entry].used):
        if room < needed_bytes and not ledger[entry].leases:
            what, path = entry.partition("/")[0], cache_folder() / entry
            log.info("removing the cached %s in %s to stay under the size limit", what, path)
            _remove(entry, ledger)
            room += sizes[entry]
    return room


def _limit_bytes(cache_bytes: int) -> float:
    """By default the cache leaves as much of its disk free as it takes."""
    if not (given := os.environ.get("TUNEBOOK_CACHE_GIB")):
        return min(LARGEST_DEFAULT_LIMIT, (shutil.disk_usage(cache_folder()).free + cache_bytes) / 2)
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * GIB
    raise InputError(f"TUNEBOOK_CACHE_GIB must be a number of GiB, such as 200, not {given!r}")


def _take_stock(ledger: _Ledger) -> None:
    _forget_ended_leases(ledger)
    present = set()
    for kind in filter(OWN_KINDS.fullmatch, os.listdir(cache_folder())):  # noqa: PTH208
        with suppress(OSError):
            names = filter(OWN_NAMES.fullmatch, os.listdir(cache_folder() / kind))  # noqa: PTH208
            present |= {f"{kind}/{name}" for name in names}
    for entry in present - ledger.keys():
        ledger[entry] = _Record((cache_folder() / entry).lstat().st_mtime)
    for entry, record in [*ledger.items()]:
        if record.size is None or entry not in present:
            path = cache_folder() / entry
            record.size = _size(path) + _size(partial_path(path))  # A kill leaves the latter.
            if not (record.size or record.leases):
                _remove(entry, ledger)


def _size(path: Path) -> int:
    """Links are not followed."""
    with suppress(OSError):
        return sum(map(_size, path.iterdir())) if path.is_dir() and not path.is_symlink() else path.lstat().st_size
    return 0


def _remove(entry: str, ledger: _Ledger) -> None:
    """Renames first, so that a kill never leaves half an entry under its name."""
    path = cache_folder() / entry
    with suppress(OSError):
        shutil.rmtree(doomed := partial_path(path), ignore_errors=True)
        _lock_path(path).unlink(missing_ok=True)
        if path.rename(doomed).is_dir() and not doomed.is_symlink():
            shutil.rmtree(doomed)
        doomed.unlink(missing_ok=True)
    del ledger[entry]
