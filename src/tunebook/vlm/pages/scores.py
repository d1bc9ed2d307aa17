"""Reads pages and scores the result."""

import io
from typing import Any

from PIL import Image
from rapidfuzz.distance import Levenshtein

from tunebook.core.errors import log
from tunebook.documents import compare_page, page_measures, page_scores
from tunebook.settings.pages import PageConfig
from tunebook.training import Evaluation, Example, Measure, Subject, gather_subjects
from tunebook.vlm.generation.answers import generate_and_score
from tunebook.vlm.generation.decoding import Generated
from tunebook.vlm.inputs.samples import TextSample
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.pages.dataset import PageDataset
from tunebook.vlm.pages.reading import PageReader, warn_of_faults
from tunebook.vlm.pages.rows import Page, PageFormat, normalisation


def evaluate_pages(
    form: PageFormat,
    loaded: Loaded,
    dataset: PageDataset,
    config: PageConfig,
    *,
    scored: bool = True,
    most_generated: int | None = None,
) -> Evaluation:
    """Every rank must call this."""
    normalise = normalisation(config)
    reader = PageReader(dataset.decode, config, None if scored else config)

    def compared(row: dict[str, Any]) -> tuple[str, str]:
        convert = str if form.scores_markup else form.without_markup
        return convert(row["prediction"]), convert(row["reference"] or "")

    def describe(sample: TextSample, output: Generated) -> dict[str, Any]:
        row = {"id": dataset.records.id(sample.index), **reader.describe(output, dataset.records[sample.index].text)}
        return row | (compare_page(*compared(row), normalise, form.without_markup) if scored else {})

    rows, losses = generate_and_score(
        loaded,
        dataset,
        config,
        describe,
        stop_tokens=dataset.stop_tokens,
        scored=scored,
        most_generated=most_generated,
        generator=reader,
    )
    by_source = dataset.sources.scores(rows, page_scores if scored else lambda _: {})
    indices, predictions = list(rows), list(rows.values())
    retried, capped = ([row["id"] for row in predictions if row[fault]] for fault in ("retried", "reached_cap"))
    warn_of_faults(retried, capped, config)
    if not (scored and predictions):
        return Evaluation(losses, predictions)

    log.info("scored with %s", normalise)
    wrong = sorted((n for n, row in enumerate(predictions) if row["cer"]), key=lambda n: -predictions[n]["cer"])
    worst = [
        _example(n, dataset.records[indices[n]], predictions[n], compared(predictions[n]), config)
        for n in wrong[: Example.SHOWN]
    ]
    loss = Measure([row["loss"] for row in predictions], [row["loss_tokens"] for row in predictions], True)
    return Evaluation(
        {"loss": losses["loss"]} | page_scores(predictions) | losses | by_source,
        predictions,
        {"normalisation.json": vars(normalise)},
        worst,
        measures=page_measures(predictions) | ({"loss": loss} if most_generated is None else {}),
        rules=vars(normalise),
        subjects=gather_subjects(indices, lambda index: _subject(dataset.records[index])),
    )


def _subject(page: Page) -> Subject:
    return Subject.of(page.text, page.images, question=page.question(), document=page.document)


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
