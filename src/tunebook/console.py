"""The logger and the progress bar. Only rank 0 speaks."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table

from tunebook.core.errors import log
from tunebook.environment import launched_as_rank

T = TypeVar("T")

SECONDS_BETWEEN_PLAIN_LINES = 15
SECONDS_BETWEEN_UPDATES = 0.02

URL = re.compile(r"[A-Za-z][\w+.-]*:/\S+")  # A `Path` leaves one of its two slashes.
# A password may hold slashes, and must then be told from a port.
URL_USER = re.compile(r"(?<=:/)(/?)(?:[^/]*|[^/:]*:(?!\d+/)[^@]*)(?=@)")
URL_QUERY = re.compile(r"""\?.+?(?=[:;,.)'"]*$)""")
# The `extra` of a line that shows users' own text, in which a URL is not one that we fetch.
USERS_TEXT = {"is_users_text": True}
# Controls that a terminal would obey, and the marks that reorder text.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C ends a `tee` too, and the run has yet to save."""
        self.quiet = True
        self._buffer.clear()


console = _Console(highlight=False, markup=False, emoji=False)


def without_secrets(text: str) -> str:
    """Hides the user, the password and the query of each URL."""
    return URL.sub(lambda url: URL_QUERY.sub("?***", URL_USER.sub(r"\1***", url[0])), text)


def without_controls(text: str) -> str:
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def printable(text: str) -> str:
    return without_controls(without_secrets(text))


def report(message: str) -> None:
    """To standard error, from any rank."""
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def _make_printable(record: logging.LogRecord) -> bool:
    clean = without_controls if getattr(record, "is_users_text", False) else printable
    record.msg, record.args = clean(record.getMessage()), ()
    return True


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if console.is_terminal and getattr(record, "shown_by_bar", False):
            return
        with suppress(OSError):  # The terminal may have closed, or the disk may be full.
            if record.levelno >= logging.WARNING:
                console.print(f"warning: {record.getMessage()}", style="yellow", soft_wrap=True)
            else:
                console.print(record.getMessage(), soft_wrap=True)


def _speaks() -> bool:
    return not launched_as_rank() or os.environ["RANK"] == "0"


def log_to_console() -> None:
    log.handlers = [_ConsoleHandler() if _speaks() else logging.NullHandler()]
    log.addFilter(_make_printable)
    log.setLevel(logging.INFO)
    log.propagate = False


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, markdown: bool = False) -> str:
    """As plain text, so that the console and the log file get the same lines."""
    columns = [Column(title, justify="right" if number else "left") for number, title in enumerate(header)]
    table = Table(*columns, box=box.MARKDOWN if markdown else box.SIMPLE_HEAD, show_edge=markdown)
    for row in rows:
        table.add_row(*row)
    plain = Console(width=120, color_system=None, highlight=False, markup=False, emoji=False)
    with plain.capture() as capture:
        plain.print(table)
    return "\n".join(line.rstrip() for line in capture.get().strip("\n").splitlines())


def progress_bar() -> Progress:
    """A bar with an ETA, which draws only on a terminal."""
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not (console.is_terminal and _speaks()),
    )


@contextmanager
def counting(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each piece of work. A terminal gets a bar, and a log an occasional plain line."""
    last_line, last_drawn, done = monotonic(), 0.0, 0

    def advance() -> None:
        nonlocal last_line, last_drawn, done
        done, now = done + 1, monotonic()
        if now - last_drawn > SECONDS_BETWEEN_UPDATES:  # An update takes as long as a tenth of a row's check.
            bar.update(task, completed=done)
            last_drawn = now
        if now - last_line > SECONDS_BETWEEN_PLAIN_LINES:
            log.info("%s: %d%s", description, done, f"/{total}" if total else "", extra={"shown_by_bar": True})
            last_line = monotonic()

    with progress_bar() as bar:
        task = bar.add_task(escape(printable(description)), total=total)
        yield advance


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yields `items`, and shows how many are done."""
    with counting(description, total) as advance:
        for item in items:
            yield item
            advance()
