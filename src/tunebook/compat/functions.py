"""Small names of version 0.1.0 that the core no longer has."""

import signal
import subprocess
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType

WORST_SAMPLES = 12


def show_supervised(encoder: Any, sample: Any, image_token: str) -> str:
    return str(encoder.show_supervised(sample, image_token))


def as_text(renderable: RenderableType) -> str:
    """A rich table as plain text, so that the console and the log file get the same lines."""
    plain = Console(width=120, color_system=None, highlight=False, markup=False, emoji=False)
    with plain.capture() as capture:
        plain.print(renderable)
    return "\n".join(line.rstrip() for line in capture.get().strip("\n").splitlines())


def wait_passing_signals(child: subprocess.Popen[bytes]) -> int:
    """Waits for a job in another process, which gets any SIGTERM. Returns its status as a shell would."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
    try:
        status = child.wait()
    finally:
        signal.signal(signal.SIGTERM, previous)
    return status if status >= 0 else 128 - status


def processor_folder(config: Any, source: Any) -> Path:
    return Path(source.processor_folder(config))
