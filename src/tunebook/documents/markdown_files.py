"""One Markdown or JSON file for each document that `predict` was given. Any other file stays, whoever wrote it."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError, first_few
from tunebook.core.files import digest, require_inside, write_text
from tunebook.data.formats.pdf_tiff import DocumentPage
from tunebook.data.media import media_digest
from tunebook.data.selection import Selection
from tunebook.documents.pairing import absolute
from tunebook.journal import Journal

CUT_MARK = "\n\n**[This page is cut off here: it reached the limit on new tokens.]**"


def markdown_names(files: Sequence[Path], given: Sequence[Path], suffix: str = ".md") -> list[Path]:
    """a/b.pdf gives a/b.md, below what all the `given` paths share. Beside a/b.png, it gives a/b.pdf.md."""
    root = os.path.commonpath([absolute(path if path.is_dir() else path.parent) for path in given])
    # With --layout-as lines, an XML file may lead to an image outside.
    whole = [path.relative_to(root) if path.is_relative_to(root) else Path(path.name) for path in map(absolute, files)]
    # Some file systems ignore case.
    taken = Counter(name for path in whole for name in {str(path).casefold(), str(path.with_suffix("")).casefold()})
    return [
        path.with_suffix(suffix) if taken[str(path.with_suffix("")).casefold()] == 1 else Path(f"{path}{suffix}")
        for path in whole
    ]


class MarkdownFiles:
    """`records` have a page each, and come from the files and folders that were `given`.

    `keys` are the pages' in the journal, which also keeps each file's document and the digests of its versions.
    """

    def __init__(
        self,
        folder: Path,
        given: Sequence[Path],
        journal: Journal,
        records: Selection[Any],
        keys: Sequence[str],
        *,
        as_lines: bool = False,
        as_json: bool = False,
        without_markup: Callable[[str], str] = str,
    ) -> None:
        self._folder, self._journal, self._without_markup = folder, journal, without_markup
        self._separator, self._as_json = "\n" if as_lines else "\n\n", as_json
        files = [_file_of(records.images(index)[0]) for index in range(len(records))]
        distinct = [*dict.fromkeys(files)]
        name_of = dict(zip(distinct, markdown_names(distinct, given, ".json" if as_json else ".md"), strict=True))
        self._names = [name_of[file] for file in files]  # of each page
        self._keys: dict[Path, list[str]] = {}
        for name, key in zip(self._names, keys, strict=True):
            self._keys.setdefault(name, []).append(key)
        rows = records.shares[0].file.rows
        # Bad rows and --max-samples leave a document with fewer pages or lines than it has.
        self.lacking = [*Counter(_file_of(rows[number]["image"]) for number in range(len(rows))) - Counter(files)]
        self._partial = {name_of[file] for file in self.lacking if file in name_of}
        if foreign := [str(name) for name in self._keys if self._is_foreign(name) and not self._is_written(name)]:
            raise InputError(
                f"{self._folder} holds {first_few(foreign)}, which tunebook did not write or which has been edited "
                "since. Move it, or name another --save"
            )
        self._documents = {name_of[file]: [str(absolute(file)), media_digest(file)] for file in distinct}
        require_inside(self._folder, *((self._folder / name).parent for name in self._keys))
        if taken := [f"{name} (for {self._documents[name][0]})" for name in self._keys if self._is_anothers(name)]:
            raise InputError(
                f"{self._folder} holds the Markdown of other documents under the names {first_few(taken)}. "
                "Name another --save"
            )

    def write_those_with(self, pages: Iterable[int]) -> int:
        """Returns how many of their documents are whole."""
        texts = ((name, self._text(name)) for name in dict.fromkeys(self._names[index] for index in pages))
        whole = 0
        for name, text in texts:
            if text is None:
                continue
            whole += 1
            if self._journal.get(f"document {name}") != self._documents[name]:
                self._journal.add({f"document {name}": self._documents[name]})
            if not self._is_foreign(name) and self._on_disk(name) != digest(text):
                self._journal.add({f"file {name}": [*self._versions(name), digest(text)]})
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                write_text(self._folder / name, text)
        return whole

    def _text(self, name: Path) -> str | None:
        if name in self._partial or not all(key in self._journal for key in reversed(self._keys[name])):
            return None
        rows = (self._journal[key] for key in self._keys[name])
        if self._as_json:  # A page that has failed is null.
            objects = ["null" if row["values"] is None else row["prediction"].strip() for row in rows]
            return (objects[0] if len(objects) == 1 else "[\n" + ",\n".join(objects) + "\n]") + "\n"
        pages = (self._without_markup(row["prediction"]).strip() + CUT_MARK * row["reached_cap"] for row in rows)
        return self._separator.join(pages) + "\n"

    def _versions(self, name: Path) -> list[str]:
        return self._journal.get(f"file {name}", [])

    def _on_disk(self, name: Path) -> str | None:
        path = self._folder / name
        return digest(path.read_bytes().decode(errors="replace")) if path.exists() else None

    def _is_foreign(self, name: Path) -> bool:
        return self._on_disk(name) not in (None, *self._versions(name))

    def _is_anothers(self, name: Path) -> bool:
        """A document stays the same one when it is moved, or when it is scanned again under its path."""
        path, content = self._documents[name]
        if not (self._folder / name).exists():
            return False
        if earlier := self._journal.get(f"document {name}"):
            return bool(path != earlier[0] and content != earlier[1])
        return path not in self._last_read

    @cached_property
    def _last_read(self) -> set[str]:
        """Earlier versions did not record documents, other than in the last predictions."""
        with suppress(OSError, ValueError, KeyError), (self._folder / "predictions.jsonl").open("rb") as lines:
            return {str(absolute(Path(json.loads(line)["file"]))) for line in lines}
        return set()

    def _is_written(self, name: Path) -> bool:
        """Then an edit of it is a correction, and nothing is left to write."""
        return (text := self._text(name)) is not None and self._versions(name)[-1:] == [digest(text)]


def _file_of(image: Any) -> Path:
    return Path(image.file if isinstance(image, DocumentPage) else image)  # type: ignore[arg-type]
