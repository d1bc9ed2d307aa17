"""Turns SIGTERM, SIGHUP and Ctrl-C into a request to stop, which the run honours where it can save."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

from tunebook.console import console
from tunebook.core.errors import Terminated, on_every_rank

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_received: list[int] = []


def stop_signal() -> int:
    """The first that this process has caught, or 0."""
    return _received[0] if _received else 0


@contextmanager
def handling_stop_signals(handler: Callable[[int], object]) -> Iterator[None]:
    """Under `nohup`, SIGHUP stays ignored."""
    with ExitStack() as stack:
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, lambda number, _: handler(number)))
        yield


def wait_passing_signals(child: subprocess.Popen[bytes]) -> int:
    """Waits for a job in another process, which gets any signal to stop. Returns its status as a shell would.

    Start it in a process group of its own, or it would get Ctrl-C twice.
    """
    with handling_stop_signals(child.send_signal):
        status = child.wait()
    return status if status >= 0 else 128 - status


@contextmanager
def catching_stop_signals() -> Iterator[None]:
    """Inside, they only set `stop_signal`. A second Ctrl-C ends the process."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    terminals = [stream for stream in (1, 2) if os.isatty(stream)]

    def note(number: int) -> None:
        _received.append(number)
        for stream in terminals if number == signal.SIGHUP else ():
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)  # Writing to a closed terminal would raise.

    # Python runs no handler while the main thread waits in a collective, so a thread listens too.
    _deafen_forked_children()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    listener = threading.Thread(target=_listen, args=(reader,), daemon=True)
    listener.start()
    previous = signal.set_wakeup_fd(writer)
    try:
        with handling_stop_signals(note):
            yield
    finally:
        signal.set_wakeup_fd(previous)
        os.write(writer, b"\0")
        listener.join()
        os.close(reader)
        os.close(writer)
        _received.clear()


def _listen(reader: int) -> None:
    interrupts = 0
    while number := os.read(reader, 1)[0]:
        if number in STOP_SIGNALS:
            _received.append(number)
        if number == signal.SIGINT:
            interrupts += 1
            with suppress(OSError):
                console.show_cursor()
                console.print("stopping after saving; Ctrl-C again ends at once" if interrupts == 1 else "interrupted")
            if interrupts > 1:
                os._exit(128 + number)


@cache
def _deafen_forked_children() -> None:
    """A loader worker would report its own Ctrl-C through the same pipe, as if it were the second."""
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def stopped_by(number: int) -> Terminated:
    error = Terminated(f"stopped by {'Ctrl-C' if number == signal.SIGINT else signal.Signals(number).name}")
    error.status = 128 + number
    return on_every_rank(error)
