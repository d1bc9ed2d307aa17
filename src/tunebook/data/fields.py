"""A row that knows which of its fields its reader has used, so that no other is ignored in silence."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunebook.core.errors import BadRow
from tunebook.data.finding import require_one_page, with_page
from tunebook.data.formats.json_csv import column_name, lower_keys
from tunebook.data.media import Media
from tunebook.data.rows import as_text
from tunebook.settings.common import DataSettings


class LeftOut(BadRow):
    """A sound row that must not be used, such as an answer marked as bad. It is counted, and stops nothing."""


class TooLong(BadRow):
    """The message for it names the --seq-length that fits all rows of its file."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"it needs {tokens} tokens, and --seq-length is {limit}")
        self.tokens = tokens


@dataclass(frozen=True)
class Naming:
    """--columns and --ignore-fields."""

    renamed: Mapping[str, str] = field(default_factory=dict)
    ignored: frozenset[str] = frozenset()

    @classmethod
    def of(cls, config: DataSettings) -> "Naming":
        pairs = (entry.partition("=") for entry in config.columns)
        renamed = {column_name(theirs): column_name(ours) for theirs, _, ours in pairs}
        return cls(renamed, frozenset(map(column_name, config.ignore_fields)))

    def apply(self, values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        """A name holds at any depth. With its prefix, such as `messages.`, it holds only there."""
        if not (self.renamed or self.ignored):
            return values
        found: dict[str, Any] = {}
        for name, value in values.items():
            if name not in self.ignored and prefix + name not in self.ignored:
                ours = self.renamed.get(prefix + name, self.renamed.get(name, name)).rpartition(".")[2]
                if ours in found:
                    raise BadRow(f"--columns leaves it with two fields named {ours}; rename or ignore the other")
                found[ours] = value
        return found


class Fields(dict[str, Any]):
    """A reader takes out what it uses. `check` and `train` list what remains. Relative paths start at `folder`."""

    __slots__ = ("_inner", "_naming", "_prefix", "folder", "notes", "numbers", "settings")

    def __init__(self, values: dict[str, Any], folder: Path, naming: Naming = Naming(), prefix: str = "") -> None:
        super().__init__(naming.apply(values, prefix))
        self.folder, self._naming, self._prefix = folder, naming, prefix
        self._inner: list[Fields] = []
        # What was changed or is worth knowing, each to follow "N row(s)". The log counts them.
        self.notes: list[str] = []
        # The row's own values of settings such as a prompt, which the run records. None if one does not apply to it.
        self.settings: dict[str, str | int | None] = {}
        # What the recipe wants to know of all rows without reading them again. See `Selection.numbers`.
        self.numbers: dict[str, int] = {}

    def take(self, *names: str, default: Any = None) -> Any:
        """The first of these fields that is there."""
        for name in names:
            if name in self:
                return self.pop(name)
        return default

    def take_text(self, *names: str) -> str | None:
        """Numbers and booleans count, as they are written."""
        for name in names:
            if name in self:
                return as_text(self.pop(name), name)
        return None

    def take_page(self, pictures: list[Media]) -> list[Media]:
        """The row's `page` applies to its PDFs and its TIFFs of several pages. Beside others it stays unused."""
        if (paged := [with_page(each, self.get("page")) for each in pictures]) != pictures:
            del self["page"]
        for each in paged:
            require_one_page(each)
        return paged

    def inner(self, values: dict[str, Any], name: str) -> "Fields":
        """An object in the field `name`, such as a turn. What remains of it is listed as `name.field`."""
        fields = Fields(lower_keys(values), self.folder, self._naming, f"{self._prefix}{name}.")
        fields.notes = self.notes
        self._inner.append(fields)
        return fields

    def twin(self) -> "Fields":
        """To read the row again. The copy's notes, and what remains of its inner objects, count as this one's."""
        twin = Fields({}, self.folder, self._naming, self._prefix)
        twin.update(self)
        twin.notes, twin._inner = self.notes, self._inner
        return twin

    def unused(self) -> list[str]:
        """An empty value holds nothing to lose."""
        own = [self._prefix + name for name, value in self.items() if value not in ("", [], {})] if self else []
        return own + [name for fields in self._inner for name in fields.unused()] if self._inner else own
