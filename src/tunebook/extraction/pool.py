"""Unlabelled rows, and the predictions for them, which are kept as they come."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from tunebook.console import track
from tunebook.core.errors import log
from tunebook.core.files import digest
from tunebook.data.formats.pdf_tiff import file_and_page
from tunebook.data.reader import Reader
from tunebook.data.rows import Row
from tunebook.data.selection import Selection
from tunebook.hardware import ranks
from tunebook.journal import Journal
from tunebook.settings.extraction import ExtractionConfig
from tunebook.sources.models import Source

Predictions = dict[int, dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Pool:
    """What a recipe tells `predict` and `review`."""

    records: Selection[Any]
    identify: Callable[[int], tuple[object, ...]]  # all that the model is asked in a record
    # Loads the model, and yields all ranks' predictions for these indices as they come.
    answer: Callable[[list[int]], Iterator[Predictions]]
    # For `review`: the reader of labelled rows, the field of their target, and what else each needs.
    reader: Reader[Any]
    target: str = "text"
    more_fields: Row = field(default_factory=dict)


class Kept:
    """The journal in --save. Every rank must call each method."""

    def __init__(self, pool: Pool, journal: Journal | None, keys: dict[int, str]) -> None:
        self._pool, self.journal, self.keys = pool, journal, keys  # on rank 0 only

    def answer_the_rest(self) -> Iterator[Predictions]:
        def unread() -> list[int]:
            if done := sum(key in (self.journal or ()) for key in self.keys.values()):
                log.info("resuming: %d of %d page(s) have been read before", done, len(self.keys))
            return sorted({key: index for index, key in self.keys.items() if key not in (self.journal or ())}.values())

        for rows in self._pool.answer(indices) if (indices := ranks.on_main(unread)) else ():
            if self.journal is not None:
                self.journal.add({self.keys[index]: row for index, row in rows.items()})
            yield rows

    def predictions(self, *, with_page: bool = False) -> Iterator[tuple[int, dict[str, Any]]]:
        """For rank 0. A row that has failed to load, or that a server has failed on, has none."""
        assert self.journal is not None
        records = self._pool.records
        for index, key in self.keys.items():
            if key in self.journal:
                row = {"id": "", "prediction": "", **self.journal[key]} | {"id": records.id(index)}
                row |= file_and_page(records.images(index)[0]) if with_page else {}
                if len(names := records.sources.names) > 1:
                    row["source"] = names[records.sources.numbers[index]]
                yield index, row


@contextmanager
def keeping(pool: Pool, indices: Sequence[int], source: Source, config: ExtractionConfig) -> Iterator[Kept]:
    with ExitStack() as stack:
        kept = [Kept(pool, None, {})]

        def begin() -> None:
            journal = stack.enter_context(Journal(config.path("save")))
            model = digest(source.cache_key(config), config.deciding_outputs("predict"))
            listed = track(indices, "listing pages", len(indices))
            kept[0] = Kept(
                pool, journal, {n: digest(model, *pool.identify(n), config.temperature and n) for n in listed}
            )

        ranks.on_main(begin)
        yield kept[0]
