"""Where `eval`, `predict` and their like write without --save: never over the results of another command."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from itertools import count
from pathlib import Path

from tunebook.core.files import digest, make_output_folder, write_text
from tunebook.journal import JOURNAL_FILE
from tunebook.settings.common import Settings
from tunebook.settings.marks import Affects, effects_of

REQUEST_FILE = ".tunebook-request"


@contextmanager
def own_folder(config: Settings) -> Iterator[Path]:
    """--save, or the first new one of NAME-2, NAME-3 and so on. Work with a journal goes on in its earlier one."""
    usual, request = config.path("save"), _request(config)
    make_output_folder(usual.parent)
    for number in count(1):
        folder = usual.with_name(f"{usual.name}-{number}") if number > 1 else usual
        with suppress(OSError, UnicodeError):
            if (folder / JOURNAL_FILE).exists() and (folder / REQUEST_FILE).read_text() == request:
                break
        with suppress(FileExistsError):
            folder.mkdir()  # Of two jobs at once, one fails here.
            write_text(folder / REQUEST_FILE, request)
            break
    try:
        yield folder
    finally:
        if [path.name for path in folder.glob("*")] == [REQUEST_FILE]:
            (folder / REQUEST_FILE).unlink()
            folder.rmdir()


def _request(config: Settings) -> str:
    """What is asked of which model. A data file that has been rewritten asks something else."""
    asked = config.values(
        each.name for each in fields(config) if Affects.JOB not in effects_of(type(config), each.name)
    )
    paths = [each for value in asked.values() for each in (value if isinstance(value, tuple) else [value])]
    states = [path.stat().st_mtime_ns for path in paths if isinstance(path, Path) and path.is_file()]
    return digest(asked, states)
