"""The `predict` verb. Each page's result goes to disk as it comes, and the same command goes on where it stopped."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from tunebook.console import USERS_TEXT
from tunebook.core.errors import Incomplete, InputError, first_few, log
from tunebook.data.media import media_digest
from tunebook.documents import MarkdownFiles, loops
from tunebook.extraction.pool import Kept, Pool, Predictions, keeping
from tunebook.extraction.predict import predict_fields
from tunebook.extraction.review import review_pool
from tunebook.hardware import ranks
from tunebook.results import PREDICTIONS_FILE
from tunebook.settings.pages import PageConfig
from tunebook.sources.models import Source
from tunebook.vlm.generation.stream import generate_rows
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.pages.dataset import PageDataset
from tunebook.vlm.pages.reading import PageReader, describe_replies, warn_of_faults
from tunebook.vlm.pages.rows import PageFormat, for_inbox
from tunebook.vlm.remote.served import Served

SHOWN = 5


def predict_pages(
    form: PageFormat, load_model: Callable[[], Loaded], dataset: PageDataset, source: Source, config: PageConfig
) -> None:
    """The model is loaded, or --server asked, only if a page is still unread. Every rank must call this."""
    served = cache(partial(Served, config))
    pool = _pool(form, served if config.server else load_model, dataset, config)
    if config.fields_schema:
        return predict_fields(pool, source, config, config.images * (config.layout_as == "pages"))
    needs_all, config = config.on_bad_row == "stop", for_inbox(config)
    records, folder = dataset.records, config.output_folder()
    with keeping(pool, range(len(records)), source, config) as kept:
        files = None
        if config.images and kept.journal is not None:
            places = folder, config.images, kept.journal, records, [*kept.keys.values()]
            files = MarkdownFiles(*places, as_lines=config.layout_as == "lines", without_markup=form.without_markup)
        for rows in kept.answer_the_rest():
            if files:
                files.write_those_with(rows)
        problems, cut = ranks.on_main(lambda: _finish(form, dataset, kept, files, config))
    if served.cache_info().currsize:  # It has been asked.
        served().require_all_answered()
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
    load = partial(Served, config, with_confidence=True) if config.server else load_model
    review_pool(_pool(form, load, dataset, config), source, config)


def _pool(form: PageFormat, load: Callable[[], Loaded | Served], dataset: PageDataset, config: PageConfig) -> Pool:
    def answer(indices: list[int]) -> Iterator[Predictions]:
        return _read(load(), dataset, indices, for_inbox(config))

    def identify(index: int) -> tuple[object, ...]:
        """By content, so that a file that was moved is not read again, and one that was changed is."""
        page = dataset.records[index]
        return [*map(media_digest, page.images)], page.prompt, page.cut

    # A row that is written for training must ask as the model was asked.
    asked = {name: getattr(config, name, None) for name in ("prompt", "system")}
    more = {name: value for name, value in asked.items() if value != getattr(type(config), name, None)}
    return Pool(records=dataset.records, identify=identify, answer=answer, reader=form.reader(config), more_fields=more)


def _read(
    model: Loaded | Served, dataset: PageDataset, indices: list[int], config: PageConfig
) -> Iterator[Predictions]:
    if isinstance(model, Served):
        answered = model.replies(dataset, indices, loops=loops if config.retry_loops else None)
        return ({index: describe_replies(dataset, config, replies)} for index, replies in answered)
    generator = (reader := PageReader(dataset.decode, config)).generator(dataset, config)
    return generate_rows(
        model, dataset, indices, config, generator, lambda _, outputs: reader.describe(dataset, outputs[0])
    )


def _finish(
    form: PageFormat, dataset: PageDataset, kept: Kept, files: MarkdownFiles | None, config: PageConfig
) -> tuple[list[str], list[str]]:
    """On rank 0. Returns what was left out, and the pages that reached the cap."""
    assert kept.journal is not None
    folder, records, retried, cut = config.path("save"), dataset.records, list[str](), list[str]()

    def rows() -> Iterator[dict[str, Any]]:
        for index, found in kept.predictions(with_page=bool(config.images)):
            text = records[index].text
            row = form.with_layout(found | {"reference": text})
            row["loops"] = row["retried"] or loops(row["prediction"], text or "")
            if index < SHOWN:
                log.info("%s: %s", row["id"], f"{row['prediction']!r:.300}", extra=USERS_TEXT)
            retried.extend([row["id"]] * row["retried"])
            cut.extend([row["id"]] * row["reached_cap"])
            yield row

    kept.journal.write_lines(PREDICTIONS_FILE, rows())
    warn_of_faults(retried, [], config)
    failed = [records.id(index) for index, key in kept.keys.items() if key not in kept.journal]
    log.info("%d prediction(s) are in %s", len(records) - len(failed), folder / PREDICTIONS_FILE)
    if files:
        log.info("%d Markdown file(s) are in %s", files.write_those_with(range(len(records))), folder)
        if not config.max_samples:
            named = "\n".join(records.problems)
            failed += [str(file) for file in files.lacking if str(file) not in named]
    return [*records.problems, *(f"{name} could not be read; a warning above says why" for name in failed)], cut
