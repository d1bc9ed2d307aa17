"""Failures that end a job with a message and no traceback."""

from typing import Any


class RunError(Exception):
    """The job cannot go on, through no fault of its input."""

    status = 1


class InputError(RunError):
    """A flag, file, row or checkpoint is wrong. The message names it and the cause."""

    status = 2


class BadRow(InputError):
    """One row of the data is unusable. `--on-bad-row` decides what follows."""


class Terminated(RunError):
    """SIGTERM ended the run, after a checkpoint was saved."""

    status = 143


def first_few(names: list[str], limit: int = 5) -> str:
    """The first few names and a count of the rest, for a message."""
    rest = len(names) - limit
    return ", ".join(names[:limit]) + (f" and {rest} more" if rest > 0 else "")


def require_private(owner: object, name: str) -> Any:
    """A library's undocumented attribute. Ask for it before setting it too: setting a renamed one would do nothing."""
    if not hasattr(owner, name):
        raise RunError(
            f"{type(owner).__name__} has no {name}, which tunebook relies on. "
            "Install the library versions that docs/devices.md lists as tested"
        )
    return getattr(owner, name)
