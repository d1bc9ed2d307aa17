"""The `predict` verb. Each page's result goes to disk as it comes, and the same command goes on where it stopped."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from tunebook.console import USERS_TEXT, track
from tunebook.core.errors import Incomplete, InputError, first_few, log
from tunebook.core.files import digest
from tunebook.data.formats.pdf_tiff import file_and_page
from tunebook.data.media import media_digest
from tunebook.documents import MarkdownFiles, loops
from tunebook.extraction.pool import Pool
from tunebook.extraction.predict import predict_fields
from tunebook.extraction.review import review_pool
from tunebook.hardware import ranks
from tunebook.journal import Journal
from tunebook.settings.pages import PageConfig
from tunebook.sources.models import Source
from tunebook.vlm.generation.stream import generate_rows
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.pages.dataset import PageDataset
from tunebook.vlm.pages.reading import PageReader, describe_replies, warn_of_faults
from tunebook.vlm.pages.rows import Page, PageFormat, for_inbox
from tunebook.vlm.remote.served import Served

SHOWN = 5


def predict_pages(
    form: PageFormat, load_model: Callable[[], Loaded], dataset: PageDataset, source: Source, config: PageConfig
) -> None:
    """The model is loaded, or --server asked, only if a page is still unread. Every rank must call this."""
    if config.fields_schema:
        is_by_page = config.layout_as == "pages"
        return predict_fields(_pool(form, load_model, dataset, config), source, config, config.images * is_by_page)
    needs_all, config = config.on_bad_row == "stop", for_inbox(config)
    records, folder = dataset.records, config.output_folder()
    with ExitStack() as stack:
        results: list[_Results] = []  # on rank 0

        def begin() -> list[int]:
            results.append(_Results(stack.enter_context(Journal(folder)), dataset, source, config, form))
            return results[0].unread()

        model = None
        if unread := ranks.on_main(begin):
            model = Served(config) if config.server else load_model()
            for rows in _read(model, dataset, unread, config):
                for own in results:
                    own.add(rows)
        problems, cut = ranks.on_main(lambda: (results[0].finish(), results[0].cut))
    if isinstance(model, Served):
        model.require_all_answered()
    faults = []
    if problems and (needs_all or len(problems) >= len(records) + len(records.problems)):
        faults += [f"{len(problems)} input(s) were left out:", *problems]
    if cut:
        limit = f"--max-new-tokens {config.max_new_tokens}"
        faults += [f"{len(cut)} page(s) were cut off at {limit}, and are marked so. Raise that for {first_few(cut)}"]
    if faults:
        raise Incomplete("\n".join(faults))


def review_pages(
    form: PageFormat, load_model: Callable[[], Loaded], dataset: PageDataset, source: Source, config: PageConfig
) -> None:
    """The `review` verb. Every rank must call this."""
    if not config.images or config.layout_as == "lines":
        raise InputError("review takes whole images and PDFs, as --images")
    review_pool(_pool(form, load_model, dataset, config), source, config)


def _pool(form: PageFormat, load_model: Callable[[], Loaded], dataset: PageDataset, config: PageConfig) -> Pool:
    def answer(indices: list[int]) -> Iterator[dict[int, dict[str, Any]]]:
        model = Served(config, with_confidence=True) if config.server else load_model()
        return _read(model, dataset, indices, for_inbox(config))

    def identify(index: int) -> str:
        return digest(*_asked_in(dataset.records[index]))

    # A row that is written for training must ask as the model was asked.
    asked = {name: getattr(config, name, None) for name in ("prompt", "system")}
    more = {name: value for name, value in asked.items() if value != getattr(type(config), name, None)}
    return Pool(records=dataset.records, identify=identify, answer=answer, reader=form.reader(config), more_fields=more)


def _asked_in(page: Page) -> tuple[object, ...]:
    """By content, so that a file that was moved is not read again, and one that was changed is."""
    return [*map(media_digest, page.images)], page.prompt, page.cut


def _read(
    model: Loaded | Served, dataset: PageDataset, indices: list[int], config: PageConfig
) -> Iterator[dict[int, dict[str, Any]]]:
    if isinstance(model, Served):
        answered = model.replies(dataset, indices, loops=loops if config.retry_loops else None)
        return ({index: describe_replies(dataset, config, replies)} for index, replies in answered)
    generator = (reader := PageReader(dataset.decode, config)).generator(dataset, config)
    return generate_rows(
        model, dataset, indices, config, generator, lambda _, outputs: reader.describe(dataset, outputs[0])
    )


class _Results:
    def __init__(
        self, journal: Journal, dataset: PageDataset, source: Source, config: PageConfig, form: PageFormat
    ) -> None:
        self._journal, self._dataset, self._config, self._form = journal, dataset, config, form
        self.cut: list[str] = []  # the pages that reached the cap, once it has finished
        model = digest(source.cache_key(config), config.deciding_outputs("predict"))
        self._keys = [self._key(model, index) for index in track(range(len(dataset)), "listing pages", len(dataset))]
        self._markdown = None
        if config.images:
            places = config.path("save"), config.images, journal, dataset.records, self._keys
            self._markdown = MarkdownFiles(
                *places, as_lines=config.layout_as == "lines", without_markup=form.without_markup
            )

    def _key(self, model: str, index: int) -> str:
        return digest(model, *_asked_in(self._dataset.records[index]), self._config.temperature and index)

    def unread(self) -> list[int]:
        if done := sum(key in self._journal for key in self._keys):
            log.info("resuming: %d of %d page(s) have been read before", done, len(self._keys))
        return sorted({key: index for index, key in enumerate(self._keys) if key not in self._journal}.values())

    def add(self, rows: dict[int, dict[str, Any]]) -> None:
        self._journal.add({self._keys[index]: row for index, row in rows.items()})
        if self._markdown:
            self._markdown.write_those_with(rows)

    def finish(self) -> list[str]:
        """Returns what was left out."""
        folder, records = self._config.path("save"), self._dataset.records
        self._journal.write_lines("predictions.jsonl", self._rows())
        failed = [self._dataset.records.id(index) for index, key in enumerate(self._keys) if key not in self._journal]
        log.info("%d prediction(s) are in %s", len(records) - len(failed), folder / "predictions.jsonl")
        if self._markdown:
            log.info("%d Markdown file(s) are in %s", self._markdown.write_those_with(range(len(records))), folder)
            if not self._config.max_samples:
                named = "\n".join(records.problems)
                failed += [str(file) for file in self._markdown.lacking if str(file) not in named]
        return [*records.problems, *(f"{name} could not be read; a warning above says why" for name in failed)]

    def _rows(self) -> Iterator[dict[str, Any]]:
        retried, sources = [], self._dataset.sources
        for index, key in enumerate(self._keys):
            if key not in self._journal:
                continue
            page = self._dataset.records[index]
            row = self._form.with_layout(
                {"id": self._dataset.records.id(index), **self._journal[key], "reference": page.text}
            )
            row["loops"] = row["retried"] or loops(row["prediction"], page.text or "")
            if self._config.images:
                row |= file_and_page(page.images[0])
            if len(sources.names) > 1:
                row["source"] = sources.names[sources.numbers[index]]
            if index < SHOWN:
                log.info("%s: %s", row["id"], f"{row['prediction']!r:.300}", extra=USERS_TEXT)
            retried += [row["id"]] * row["retried"]
            self.cut += [row["id"]] * row["reached_cap"]
            yield row
        warn_of_faults(retried, [], self._config)
