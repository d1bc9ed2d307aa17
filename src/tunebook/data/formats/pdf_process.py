"""Calls the functions of `pdfium` in their own process. Each process that reads PDFs starts one, and keeps it."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunebook.core.errors import BadRow, RunError

MOST_BYTES = 3 * 2**29  # for a page, besides its pixels
MOST_SECONDS = 15  # of processor time
OUT_OF_MEMORY = 3  # as in `pdfium`, which only that process imports
SCRIPT = Path(__file__).with_name("pdfium.py")

# By the caller's process and thread. A forked worker must not use the pipes of its parent.
_running: dict[tuple[int, int], subprocess.Popen[bytes]] = {}


def call_pdfium(work: str, file: Path | bytes, *arguments: object, more_bytes: int = 0) -> Any:
    """Raises `BadRow`."""
    caller = os.getpid(), threading.get_ident()
    process = _running.pop(caller, None)
    if not process or process.poll() is not None:
        process = subprocess.Popen([sys.executable, "-P", SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdin and process.stdout
    name, source = (file, str(file.absolute())) if isinstance(file, Path) else ("in the row", file)
    try:
        pickle.dump((work, (source, *arguments), MOST_BYTES + more_bytes, MOST_SECONDS), process.stdin)
        process.stdin.flush()
        fault, result = pickle.load(process.stdout)
        _running[caller] = process
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        fault, result = _why_ended(process.wait(), name), None
    finally:
        if caller not in _running:
            process.kill()
            with suppress(BrokenPipeError):
                process.communicate()
    if fault:
        raise BadRow(f"the PDF {name} {fault}")
    return result


def _why_ended(status: int, name: object) -> str:
    advice = "If it is sound, give its pages as images"
    if status == OUT_OF_MEMORY:
        return f"needs more than the limit of {MOST_BYTES / 2**30:g} GiB of memory for a page. {advice}"
    if status == -signal.SIGPROF:
        return f"needs more than the limit of {MOST_SECONDS} seconds for a page. {advice}"
    if -status in (signal.SIGSEGV, signal.SIGABRT, signal.SIGTRAP, signal.SIGILL, signal.SIGBUS, signal.SIGFPE):
        return f"is damaged, or too large for the memory: PDFium ended with {signal.Signals(-status).name}"
    raise RunError(f"the process that read the PDF {name} ended with status {status}")
