"""What a recipe tells the toolkit about its data."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from tunebook.data.fields import Fields
from tunebook.data.media import Media
from tunebook.data.rows import Rows
from tunebook.data.splits import Part

T = TypeVar("T")


class GroupName(str):
    """Among a record's `shares`: a name that the data gives it, which may mean something else in other data."""


@dataclass(frozen=True, kw_only=True)
class Reader(Generic[T]):
    # From a row to the recipe's own record, or `BadRow`. It runs on every row before step 1, so it should be cheap.
    parse: Callable[[Fields], T]
    # Names by which the header of a CSV file or a workbook is known.
    columns: Collection[str] = ()
    # The rows of a file or folder in one of the recipe's own forms, else None.
    open: Callable[[Path], Rows | None] = lambda path: None
    # The parts of a folder in one of the recipe's own layouts, else None.
    find_parts: Callable[[Path], list[Part] | None] = lambda folder: None
    # The images, documents and passages of a record. Rows that share one stay on the same side of a split.
    shares: Callable[[T], Iterable[Media | str]] = lambda record: ()
    # The inputs that a record has an answer to, each as its texts and images. The last is the one that is evaluated.
    # A training row that repeats an evaluated input is left out. Without this, only a copy of the whole row is.
    asks: Callable[[T], Iterable[Sequence[Media | str]]] | None = None
    # Raises `BadRow` for a record that training cannot take, such as `TooLong`. It runs only before step 1.
    check: Callable[[T], None] | None = None
    # A record's class, of which --val-ratio takes an equal share.
    stratum: Callable[[T], str] | None = None
    # Whatever else decides what `parse` accepts, besides the settings. A large file's check is cached under it.
    purpose: str = ""
