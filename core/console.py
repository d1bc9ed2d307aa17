"""The logger and the progress bar. Only rank 0 speaks."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table

from tunebook.core.environment import launched_as_rank

T = TypeVar("T")

SECONDS_BETWEEN_PLAIN_LINES = 15

log = logging.getLogger("tunebook")
console = Console(highlight=False, markup=False, emoji=False)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if console.is_terminal and getattr(record, "shown_by_bar", False):
            return
        if record.levelno >= logging.WARNING:
            console.print(f"warning: {record.getMessage()}", style="yellow", soft_wrap=True)
        else:
            console.print(record.getMessage(), soft_wrap=True)


def _speaks() -> bool:
    return not launched_as_rank() or os.environ["RANK"] == "0"


def log_to_console() -> None:
    log.handlers = [_ConsoleHandler() if _speaks() else logging.NullHandler()]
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


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yields `items`, with a bar on a terminal and an occasional plain line in a log."""
    last_line = monotonic()
    with progress_bar() as bar:
        task = bar.add_task(description, total=total)
        for done, item in enumerate(items, start=1):
            yield item
            bar.advance(task)
            if monotonic() - last_line > SECONDS_BETWEEN_PLAIN_LINES:
                log.info("%s: %d/%d", description, done, total, extra={"shown_by_bar": True})
                last_line = monotonic()
