"""Reads pages and scores the result, and the `eval` verb."""

import io
from typing import Any

from PIL import Image
from rapidfuzz.distance import Levenshtein

from tunebook import log
from tunebook.data import open_evaluation
from tunebook.documents import Normalisation, compare_page, page_measures, page_scores
from tunebook.sources import resolve_source
from tunebook.training import Evaluation, Example, Measure, Subject, gather_subjects
from tunebook.vlm import Generated, Loaded, TextSample, generate_and_score, with_room_for_answers

from .config import Config
from .data import Pages
from .inputs.pages import Page
from .inputs.reader import page_reader
from .model.generation import PageReader, warn_of_faults
from .model.markup import without_markup
from .model.parts import load_model
from .model.source import load_processor
from .model.tiny import write_tiny


def evaluate(
    loaded: Loaded, dataset: Pages, config: Config, *, scored: bool = True, most_generated: int | None = None
) -> Evaluation:
    """Every rank must call this."""
    normalise = Normalisation(config.unicode_form, config.fold_case, config.fold_whitespace)
    reader = PageReader(dataset.encoder, config, None if scored else config)

    def describe(sample: TextSample, output: Generated) -> dict[str, Any]:
        row = {"id": dataset.id(sample.index), **reader.describe(output, dataset.records[sample.index].text)}
        return row | (
            compare_page(row["prediction"], row["reference"] or "", normalise, without_markup) if scored else {}
        )

    rows, losses = generate_and_score(
        loaded,
        dataset,
        config,
        describe,
        stop_tokens=[dataset.stop_token],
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
        _example(n, dataset.records[indices[n]], predictions[n], normalise, config) for n in wrong[: Example.SHOWN]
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
    """Its prompt is left out, so that runs with different prompts can be compared."""
    return Subject.of(page.text, page.images, question="" if page.images else page.prompt, document=page.document)


def _example(place: int, page: Page, row: dict[str, Any], normalise: Normalisation, config: Config) -> Example:
    reference, prediction = normalise(row["reference"]), normalise(row["prediction"])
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


def run_eval(config: Config) -> None:
    records = open_evaluation(config, page_reader(config))
    source = resolve_source(config, write_tiny)
    processor = load_processor(config, source)
    dataset = Pages(records, processor, config, training=False)
    config, folder = with_room_for_answers(config, dataset), config.output_folder()
    evaluation = evaluate(load_model(config, source, processor, training=False, data=(None, dataset)), dataset, config)
    evaluation.write(folder, config)
    evaluation.announce(folder)
