"""Conversations that come from no file, but from a flag or a Python call."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError
from tunebook.data.finding import find_media
from tunebook.data.in_memory import images_given, plain, table_rows
from tunebook.data.media import is_document, pages_of
from tunebook.data.rows import Row


def all_pages(images: Iterable[Any]) -> list[Any]:
    pages = [page for image in images for page in pages_of(find_media(image, Path.cwd()))]
    return [str(page) if isinstance(page, Path) else page for page in pages]


def rows_asked(asked: Any, images: Any = None) -> tuple[list[Row], bool]:
    """For a question, a list of messages, a row, or any iterable of those. It also tells whether there was only one."""
    if isinstance(asked, Iterable) and not isinstance(asked, str | bytes | dict) and not hasattr(asked, "read"):
        asked = [*table_rows(asked)]
    is_one = not isinstance(asked, list) or _is_conversation(asked)
    if images is not None and not is_one:
        raise InputError('`images` go with one input. Give several as rows: {"query": ..., "images": [...]}')
    rows = [plain(_as_row(each)) for each in ([asked] if is_one else asked)]
    if images is not None:
        if rows[0].keys() & {"image", "images"}:
            raise InputError("this row has images of its own, so it takes no `images`")
        rows[0] = rows[0] | {"images": all_pages(image for image, _ in images_given(images, is_document)[0])}
    return rows, is_one


def _is_conversation(values: Any) -> bool:
    return bool(values) and all(isinstance(value, dict) and value.keys() & {"role", "from"} for value in values)


def _as_row(asked: Any) -> Row:
    if isinstance(asked, dict):
        return asked
    if isinstance(asked, list | tuple):
        return {"messages": [*asked]}
    if not isinstance(asked, str):
        raise InputError(f"expected a question or a conversation, not {asked!r:.60}. Images go into `images`")
    return {"query": asked}
