"""Opens text as people save it: UTF-8 with or without a byte order mark, UTF-16 or UTF-32, any line ending."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from tunebook.core.errors import InputError


def encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        # JSON's detector goes by the byte order mark, then by where the zero bytes are.
        return json.detect_encoding(file.read(4))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding_of(path)) as file:
            yield file
    except UnicodeError:
        raise InputError(f"{path}{_first_undecodable_line(path)}: not UTF-8 or UTF-16 text. Save it as UTF-8") from None
    except OSError as error:
        if error.filename != str(path):
            raise
        raise InputError(f"{path}: {error.strerror}") from None


def _first_undecodable_line(path: Path) -> str:
    with path.open(encoding=encoding_of(path), errors="replace") as file:
        return next((f", line {number}" for number, line in enumerate(file, start=1) if "\ufffd" in line), "")


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
