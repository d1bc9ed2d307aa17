"""The logger, and the failures that end a job with a message and no traceback."""

import logging
import traceback
from typing import TypeVar

log = logging.getLogger("tunebook")


class RunError(Exception):
    """The job cannot go on, through no fault of its input."""

    status = 1
    # Whether all ranks raise it at the same point, so that they can still save together.
    on_every_rank = False


class InputError(RunError):
    """A flag, file, row or checkpoint is wrong. The message names it and the cause."""

    status = 2


class BadRow(InputError):
    """One row of the data is unusable. `--on-bad-row` decides what follows."""


class Incomplete(InputError):
    """The job has left some input out. What it wrote is sound, and is uploaded. Every rank must raise it."""


class Terminated(RunError):
    """A signal ended the run."""

    status = 143


E = TypeVar("E", bound=RunError)


def on_every_rank(error: E) -> E:
    error.on_every_rank = True
    return error


def as_run_error(error: Exception) -> RunError:
    """In a form that can travel to another process. An unforeseen error keeps its traceback, as text."""
    if isinstance(error, RunError):
        return error
    if isinstance(error, OSError) and error.strerror:
        return RunError(error.strerror + (f": {error.filename}" if error.filename else ""))
    return RunError("".join(traceback.format_exception(error)).rstrip())


def first_few(names: list[str], limit: int = 5) -> str:
    """The first few names and a count of the rest, for a message."""
    rest = len(names) - limit
    return ", ".join(names[:limit]) + (f" and {rest} more" if rest > 0 else "")
