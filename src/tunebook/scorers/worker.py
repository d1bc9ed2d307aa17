"""The process of an `OwnScorer`. It answers each request with a fault or a result, and ends when its pipe closes."""

import faulthandler
import importlib.util
import math
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


def load(file: Path, name: str) -> tuple[str, Any]:
    sys.path.insert(0, str(file.parent))  # as for a script
    spec: Any = importlib.util.spec_from_file_location(f"scorer_{file.stem}", file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))  # Cached bytecode can miss a quick edit.
    function = getattr(module, name, None)
    return ("", function) if callable(function) else ("is not a function of that file", None)


def score(function: Callable[..., Any], *arguments: object) -> tuple[str, Any]:
    value = function(*arguments)
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and math.isfinite(float(value)):
            return "", float(value)
    return f"gave {value!r:.100}, and not a finite number", None


def in_time(seconds: float, work: Callable[..., tuple[str, Any]], *arguments: object) -> tuple[str, Any]:
    faulthandler.dump_traceback_later(seconds, exit=True)  # It also shows where the function hung.
    try:
        return work(*arguments)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        place = f" in line {frames[0].lineno}" if frames else ""
        return f"raised {type(error).__name__}{place}: {error!s:.500}", None
    finally:
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()


def serve(pipe: Connection) -> None:
    # A scheduler signals every process, and the run may still have to finish its step.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    file, name, seconds = pipe.recv()
    fault, function = in_time(seconds, load, file, name)
    pipe.send((fault, None))
    while not fault:
        pipe.send(in_time(seconds, score, function, *pipe.recv()))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
