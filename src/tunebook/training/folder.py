"""Claims a run folder: it must be new, empty or an earlier run, and no other job may be using it."""

import errno
import fcntl
import logging
import os
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import get_args

from tunebook.console import printable
from tunebook.core.errors import InputError, log
from tunebook.core.files import make_output_folder, require_inside
from tunebook.core.model_files import ARGS_FILE, TEMPLATES_FOLDER
from tunebook.data.media import is_stray
from tunebook.hardware import ranks
from tunebook.settings.common import Tracker
from tunebook.sources.run_files import BASES_FOLDER, BEFORE_FOLDER, read_settings

LOCK_FILE = ".tunebook-run"
# A run never touches these. `plan` and `check` write the last two, often given the command that is to train.
TOLERATED = ("lost+found", "plan.json", "sheet.png")
# What a run appends to, or writes into. Its other files are replaced by renaming, which follows no link.
WRITTEN_IN_PLACE = (
    *(LOCK_FILE, ".*.lock", "train.log", "metrics.jsonl", "checkpoints", "checkpoints/*step-*", "export"),
    *(f"export/{TEMPLATES_FOLDER}", BEFORE_FOLDER, BASES_FOLDER, "profile", "profile/*", *get_args(Tracker)),
)


@contextmanager
def claim_folder(folder: Path) -> Iterator[bool]:
    """Yields whether this rank owns a copy of the folder: rank 0, and the first rank of a node that cannot see it."""
    with ExitStack() as stack:
        token = ranks.on_main(lambda: stack.enter_context(_locked(folder)))
        lock = folder / LOCK_FILE
        sees_main_copy = lock.is_file() and lock.read_text() == token if not ranks.is_main() else True
        owner = ranks.is_main() or (ranks.leads_node() and not sees_main_copy)
        if owner and not ranks.is_main():
            stack.enter_context(_locked(folder))
        if owner:
            for leftover in [*folder.glob(".*.partial"), *folder.glob("checkpoints/.*.partial")]:
                leftover.unlink() if leftover.is_symlink() or leftover.is_file() else shutil.rmtree(leftover)
        ranks.barrier()
        yield owner


@contextmanager
def _locked(folder: Path) -> Iterator[str]:
    make_output_folder(folder)
    is_model = any(folder.glob("*.safetensors"))
    is_run = (folder / LOCK_FILE).exists() or (
        (folder / ARGS_FILE).is_file() and read_settings(folder) and not is_model
    )
    if not is_run and not all(is_stray(path) or path.name in TOLERATED for path in folder.iterdir()):
        raise InputError(f"--save {folder} holds files but is not a run. Name a new or empty folder")
    entries = [*folder.glob("*"), *folder.glob("*/*")]  # A plain name would not find a link that leads nowhere yet.
    require_inside(folder, *(path for path in entries if _is_written_in_place(path.relative_to(folder))))
    with (folder / LOCK_FILE).open("a+") as file:
        try:
            # A process lock: it ends with this process, and loader workers do not inherit it.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                raise InputError(f"--save {folder} is in use by a run on {file.read().partition(' ')[0]}") from None
            log.warning("%s cannot be locked (%s), so nothing stops a second run from using it", folder, error.strerror)
        token = f"{socket.gethostname()} {uuid.uuid4()}"
        file.truncate(0)
        file.write(token)
        file.flush()
        os.fsync(file.fileno())
        yield token


def _is_written_in_place(name: Path) -> bool:
    return any(fnmatchcase(name.as_posix(), pattern) for pattern in WRITTEN_IN_PLACE)


class _AppendingHandler(logging.Handler):
    """Opens the file for each line, since a download may replace it. A full disk is reported by what needs the room."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write(self.format(record) + "\n")


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    handler = _AppendingHandler(path) if ranks.is_main() else logging.NullHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    try:
        yield
    except Exception as error:
        handler.handle(log.makeRecord(log.name, logging.ERROR, "", 0, "%s", (printable(str(error)),), None))
        raise
    finally:
        log.removeHandler(handler)
        handler.close()
