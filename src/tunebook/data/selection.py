"""Records chosen from several files, each of which belongs to a named source."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from tunebook.core.errors import BadRow, first_few, log
from tunebook.core.files import digest
from tunebook.data.fields import Fields, Naming
from tunebook.data.finding import allowing_missing_media
from tunebook.data.media import Media, file_of
from tunebook.data.pinned_rows import PinnedRows
from tunebook.data.reader import Reader
from tunebook.data.rows import Rows
from tunebook.data.samples import DataSources
from tunebook.data.survey import Survey, survey_rows, take_split
from tunebook.settings.common import DataSettings

T = TypeVar("T")


class File(Generic[T]):
    """The rows of one file or folder, and what a pass over them has found. Every rank must construct this."""

    def __init__(
        self,
        rows: Rows,
        source: str,
        reader: Reader[T],
        config: DataSettings,
        pinned: PinnedRows,
        *,
        for_split: bool = False,
        with_keys: bool = True,
    ) -> None:
        self.pinned = pinned
        self.rows, self.source, self.reader, self._reported = rows, source, reader, False
        self._naming, self._folder = Naming.of(config), rows.folder or config.data_dir or rows.path.parent
        self.survey = survey = survey_rows(rows, self.fields, reader, config, for_split=for_split, with_keys=with_keys)
        left_out = pinned.rows_to_leave_out(rows.fingerprint, [*survey.bad, *survey.left_out], survey.only_missing)
        self.kept = np.delete(np.arange(len(rows)), left_out)
        naming = [config.columns, config.encoding] if config.columns or config.encoding else []
        self.fingerprint = digest(rows.fingerprint, left_out, *naming)

    def report(self) -> None:
        """Once, however many splits the file serves."""
        if self._reported:
            return
        self._reported = True
        if unused := [f"{name} ({count})" for name, count in sorted(self.survey.unused.items())]:
            log.warning(
                "%s: these fields are not used, in so many rows: %s. "
                "--columns THEIRS=OURS renames one, and --ignore-fields silences one",
                self.rows.path,
                first_few(unused, 30),
            )
        for note, count in sorted(self.survey.notes.items()):
            log.warning("%s: %d row(s) %s", self.rows.path, count, note)

    def fields(self, index: int) -> Fields:
        return Fields(self.rows[index], self._folder, self._naming)


@dataclass(frozen=True)
class Share(Generic[T]):
    """Some rows of a file, bad ones among them."""

    file: File[T]
    rows: np.ndarray

    @property
    def problems(self) -> list[str]:
        bad, too_long = self.file.survey.bad, self.file.survey.too_long
        advice = f". --seq-length {max(too_long.values(), default=0)} fits every row of the file"
        return [
            f"{self.file.rows.where(index)}: {bad[index]}{advice * (index in too_long)}"
            for index in np.intersect1d([*bad], self.rows).astype(int).tolist()
        ]

    @property
    def kept(self) -> np.ndarray:
        return self.rows[np.isin(self.rows, self.file.kept, kind="table")]


class Selection(Generic[T]):
    """`positions` number its records among all its files' usable rows, which `whole_fingerprint` covers."""

    def __init__(self, shares: Sequence[Share[T]], problems: list[str]) -> None:
        self.shares, self.problems = [Share(share.file, share.kept) for share in shares], problems
        files = [share.file for share in shares]
        self.path, self.media_state = files[0].rows.path, sum(file.survey.media_state for file in files)
        self.pinned = files[0].pinned
        self._reader: Reader[T] | None = None
        self._files = np.repeat(np.arange(len(files), dtype=np.int32), [len(share.rows) for share in self.shares])
        self._indices = np.concatenate([share.rows for share in self.shares])
        names = [*dict.fromkeys(file.source for file in files)]
        self.sources = DataSources(names, np.array([names.index(file.source) for file in files], np.int32)[self._files])

        starts = np.cumsum([0, *(len(file.kept) for file in files)])
        places = [
            start + share.file.kept.searchsorted(share.rows) for start, share in zip(starts, self.shares, strict=False)
        ]
        self.positions = np.concatenate(places)
        self.whole_fingerprint = (
            files[0].fingerprint if len(files) == 1 else digest([file.fingerprint for file in files])
        )
        chosen = hashlib.sha256(self.positions.tobytes()).hexdigest()
        self.fingerprint = self.whole_fingerprint if len(self) == starts[-1] else digest(self.whole_fingerprint, chosen)

    def only(self, indices: Sequence[int] | np.ndarray) -> "Selection[T]":
        """These of its records, in their own order."""
        chosen = np.zeros(len(self), dtype=bool)
        chosen[indices] = True
        shares = [Share(share.file, self._indices[chosen & (self._files == n)]) for n, share in enumerate(self.shares)]
        return Selection(shares, self.problems).read_by(self._reader)

    def without(self, indices: Sequence[int] | np.ndarray) -> "Selection[T]":
        return self.only(np.delete(np.arange(len(self)), indices))

    def read_by(self, reader: Reader[T] | None) -> "Selection[T]":
        """The same rows through a reader that accepts them all, but gives them other defaults."""
        (twin := copy(self))._reader = reader
        return twin

    def some(self, count: int) -> list[int]:
        """Indices from all over it, the same in every run."""
        generator = np.random.RandomState(0)
        drawn = generator.permutation(len(self)) if len(self) <= count else generator.randint(len(self), size=count)
        return [*dict.fromkeys(drawn.tolist())]

    def from_survey(self, pairs_in: Callable[[Survey], Any]) -> tuple[np.ndarray, np.ndarray]:
        """Of a survey's pairs of a row and a value: the indices of these records, and their values."""
        found, start = [], 0
        for share in self.shares:
            indices = np.full(len(share.file.rows), -1)
            indices[share.rows] = start + np.arange(len(share.rows))
            pairs = np.array(pairs_in(share.file.survey), dtype=np.int64).reshape(-1, 2)
            pairs[:, 0] = indices[pairs[:, 0]]
            found.append(pairs[pairs[:, 0] >= 0])
            start += len(share.rows)
        indices, values = np.concatenate(found).T
        return indices, values

    def numbers(self, name: str) -> np.ndarray:
        """For each record, what its reader has put into `Fields.numbers` under this name, or 0."""
        indices, values = self.from_survey(lambda survey: survey.numbers.get(name, ()))
        found = np.zeros(len(self), dtype=np.int64)
        found[indices] = values
        return found

    def _find(self, index: int) -> tuple[File[T], int]:
        return self.shares[self._files[index]].file, int(self._indices[index])

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> T:
        file, row = self._find(index)
        fields = file.fields(row)
        take_split(fields)
        with allowing_missing_media():
            return (self._reader or file.reader).parse(fields)

    def fields(self, index: int) -> Fields:
        """Its row, before any reader has taken from it."""
        file, row = self._find(index)
        return file.fields(row)

    def id(self, index: int, fallback: str | None = None) -> str:
        """The row's own `id`, else the fallback, else its line or row number: after its file, if there are several."""
        file, row = self._find(index)
        if (own := file.fields(row).get("id", fallback)) not in (None, ""):
            return str(own)
        return str(file.rows.number(row)) if len(self.shares) == 1 else f"{file.rows.path}:{file.rows.number(row)}"

    def where(self, index: int) -> str:
        file, row = self._find(index)
        return file.rows.where(row)

    def images(self, index: int) -> list[Media]:
        """Those that its reader `shares`, videos among them."""
        return [each for each in self._find(index)[0].reader.shares(self[index]) if not isinstance(each, str)]

    def inputs(self, index: int) -> list[Sequence[Media | str]]:
        """What its reader `asks`, if it says."""
        return [*asks(self[index])] if (asks := self._find(index)[0].reader.asks) else []

    def describe(self, index: int) -> str:
        """One line with its place, its id, and the files of its images."""
        files = [str(each) for each in self.images(index) if isinstance(file_of(each), Path)]
        return f"{self.where(index)}, id {self.id(index)!r}" + "".join(f", {name!r}" for name in files)

    @contextmanager
    def naming_row(self, index: int) -> Iterator[None]:
        """Puts the file and the row in front of a `BadRow` raised inside."""
        try:
            yield
        except BadRow as error:
            raise BadRow(f"{self.where(index)}: {error}") from None


def require_readable(records: Selection[T]) -> Selection[T]:
    """After `read_by` with a stricter reader, so that a row fails now and not in the middle of a run."""
    for index in range(len(records)):
        with records.naming_row(index):
            records[index]
    return records
