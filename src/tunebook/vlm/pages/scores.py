"""Reads pages and scores the result."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

from PIL import Image
from rapidfuzz.distance import Levenshtein

from tunebook.core.errors import log
from tunebook.documents import compare_page, loops, page_measures, page_scores
from tunebook.extraction.values import in_any_spelling
from tunebook.settings.pages import PageConfig
from tunebook.training import Evaluation, Example, Subject, gather_subjects
from tunebook.vlm.generation.answers import generate_and_score, loss_measure, with_losses
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.pages.dataset import PageDataset
from tunebook.vlm.pages.reading import PageReader, describe_replies, warn_of_faults
from tunebook.vlm.pages.rows import Page, PageFormat, normalisation
from tunebook.vlm.remote.served import Served


def evaluate_pages(
    form: PageFormat,
    loaded: Loaded | Served,
    dataset: PageDataset,
    config: PageConfig,
    *,
    scored: bool = True,
    most_generated: int | None = None,
) -> Evaluation:
    """Every rank must call this."""
    normalise, judge = normalisation(config), form.judge(dataset.records, config)
    compares = scored and judge.has_references

    def compared(row: dict[str, Any]) -> tuple[str, str]:
        convert = str if form.scores_markup else form.without_markup
        return convert(row["prediction"]), convert(row["reference"] or "")

    def row_of(index: int, describe: Callable[[str | None], dict[str, Any]]) -> dict[str, Any]:
        row = {"id": dataset.records.id(index), **describe(dataset.records[index].text)}
        return row | (compare_page(*compared(row), normalise, form.without_markup) if compares else {})

    losses: dict[str, float] = {}
    if isinstance(loaded, Served):
        answered = loaded.all_replies(dataset, greedy=scored, loops=loops if config.retry_loops else None)
        rows = {
            index: row_of(index, partial(describe_replies, dataset, config, replies))
            for index, replies in answered.items()
        }
    else:
        reader = PageReader(dataset.decode, config)
        rows, losses = generate_and_score(
            loaded,
            dataset,
            config,
            lambda sample, output: row_of(sample.index, partial(reader.describe, dataset, output)),
            stop_tokens=dataset.stop_tokens,
            scored=compares,
            most_generated=most_generated,
            generator=reader.generator(dataset, None if scored else config),
        )
    by_source = dataset.sources.scores(rows, page_scores if compares else lambda _: {})
    indices, predictions = list(rows), list(rows.values())
    retried, capped = ([row["id"] for row in predictions if row[fault]] for fault in ("retried", "reached_cap"))
    warn_of_faults(retried, capped, config)
    if not (scored and predictions):
        return Evaluation(losses, predictions)

    log.info("scored with %s", normalise)
    subjects = gather_subjects(indices, lambda index: _subject(dataset.records[index]))
    if not compares:
        return judge.added_to(Evaluation({}, predictions, subjects=subjects, rules=vars(normalise)), indices)
    wrong = sorted((n for n, row in enumerate(predictions) if row["cer"]), key=lambda n: -predictions[n]["cer"])
    worst = [
        _example(n, dataset.records[indices[n]], predictions[n], compared(predictions[n]), config)
        for n in wrong[: Example.SHOWN]
    ]
    evaluation = Evaluation(
        with_losses(page_scores(predictions), losses) | by_source,
        predictions,
        {"normalisation.json": vars(normalise)},
        worst,
        measures=page_measures(predictions) | (loss_measure(predictions) if most_generated is None else {}),
        rules=vars(normalise),
        subjects=subjects,
    )
    return judge.added_to(evaluation, indices)


def _subject(page: Page) -> Subject:
    return Subject.of(
        page.text and in_any_spelling(page.text), page.images, question=page.question(), document=page.document
    )


def _example(place: int, page: Page, row: dict[str, Any], texts: tuple[str, str], config: PageConfig) -> Example:
    prediction, reference = map(normalisation(config), texts)
    missed: list[tuple[str, str]] = []
    written: list[tuple[str, str]] = []
    for edit, start, end, own_start, own_end in Levenshtein.opcodes(reference, prediction).as_list():
        missed.append((reference[start:end], "" if edit == "equal" else "right"))
        written.append((prediction[own_start:own_end], "" if edit == "equal" else "wrong"))
    images = [_as_png(*page.load_images(config.dpi, config.white_level))] if page.cut else page.images
    title = f"CER {row['cer']:.1f}" + ", read again after a loop" * row["retried"]
    return Example(title, {"reference": missed, "prediction": written}, images, place)


def _as_png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
