"""Writes that a kill cannot tear, and fingerprints of what was read."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError

FORMAT_VERSION = 1
# Many readers end a line at the first three. Surrogates stand for the bytes of a file name that is not UTF-8.
ESCAPED = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029, *range(0xD800, 0xE000))}


def make_output_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--save {folder}: {error.strerror}") from None
    return folder


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error})") from None


def read_versioned(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object")
    if content.get("format_version", FORMAT_VERSION) not in range(FORMAT_VERSION + 1):
        raise InputError(f"{path} has format version {content['format_version']}; upgrade tunebook to read it")
    return content


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a hidden path that replaces `path` once the block has finished."""
    partial = free_partial_path(path)
    yield partial
    flush_to_disk(partial)
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(_finite(value), indent=2, ensure_ascii=False, default=str).translate(ESCAPED) + "\n"


def json_line(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=str).translate(ESCAPED) + "\n"


def write_json_lines(path: Path, values: Iterable[Any]) -> None:
    write_text(path, "".join(map(json_line, values)))


def _finite(value: Any) -> Any:
    """JSON has no NaN or Infinity; they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_finite, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def partial_path(path: Path) -> Path:
    name = path.name if len(os.fsencode(path.name)) < 240 else digest(path.name)  # File systems allow 255 bytes.
    return path.with_name(f".{name}.partial")


def free_partial_path(path: Path) -> Path:
    """Whatever lay there is gone, so writing to it follows no link."""
    (partial := partial_path(path)).unlink(missing_ok=True)
    return partial


def is_inside(folder: Path, path: Path) -> bool:
    """With all links followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def require_inside(folder: Path, *paths: Path) -> None:
    """For what is about to be written in place or into, since `folder` may be somebody else's."""
    for path in paths:
        if not is_inside(folder, path):
            link = next((each for each in (path, *path.parents) if each.is_symlink()), path)
            raise InputError(
                f"{link} is a link that leads out of {folder}, and nothing is written or deleted through one. "
                "Remove the link, or put what it leads to in its place"
            )


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_folder(folder: Path) -> None:
    """Renames first, so that a kill never leaves half a folder under the real name."""
    if folder.exists():
        doomed = folder.with_name(f".{folder.name}.old.partial")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


def commit_folder(partial: Path, folder: Path) -> None:
    for path in partial.rglob("*"):
        flush_to_disk(path)
    remove_folder(folder)
    partial.rename(folder)
    flush_to_disk(folder.parent)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder that replaces `folder` once the block has finished."""
    partial = partial_path(folder)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        commit_folder(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
