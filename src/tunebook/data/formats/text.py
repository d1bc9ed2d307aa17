"""Turns bytes into text: UTF-8, UTF-16, UTF-32 or --encoding, with any byte order mark and line ending."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError

ADVICE = "Save it as UTF-8, or name its encoding, such as --encoding cp1252 or --encoding gbk"


def open_bytes(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def open_text(path: Path, encoding: str | None = None, file: Any = None) -> io.TextIOWrapper:
    """Wrong bytes become lone surrogates, so that they fail in their own line and not where the decoder reads ahead."""
    file = file or open_bytes(path)
    codec = json.detect_encoding(file.peek(4)[:4]) if is_default(encoding) else encoding
    return io.TextIOWrapper(file, codec, errors="surrogateescape")


def line_as_text(line: bytes, errors: str = "surrogatepass") -> str:
    """Of a UTF-8 file that is read in place. Files that were joined have a byte order mark in any line."""
    return line.decode("utf-8", errors).removeprefix("\ufeff")


def stream_text(path: Path, chunk: int | None = None, file: Any = None, encoding: str | None = None) -> Iterator[str]:
    """`path`, or an open `file` that goes by that name, in lines or in chunks of so many characters."""
    line = 1
    with open_text(path, encoding, file) as text:
        try:
            while piece := text.read(chunk) if chunk else text.readline():
                line += piece.encode().count(b"\n")
                yield piece
        except UnicodeError as error:
            line += piece.count("\n", 0, error.start) if isinstance(error, UnicodeEncodeError) else 0
            raise InputError(f"{path}, line {line}: not {encoding or 'UTF-8 or UTF-16'} text. {ADVICE}") from None


def is_default(encoding: str | None) -> bool:
    return encoding is None or codecs.lookup(encoding).name == "utf-8"


def read_text(path: Path, file: Any = None, encoding: str | None = None) -> str:
    return "".join(stream_text(path, file=file, encoding=encoding))
