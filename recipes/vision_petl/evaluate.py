"""Scores a classifier, and the `eval` and `predict` verbs."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tunebook import log
from tunebook.data import evaluation_batches
from tunebook.hardware import ranks
from tunebook.sources import resolve_source
from tunebook.training import Confusion, Evaluation, Example, Measure, Subject, evaluating, gather_subjects

from .config import NONE_OF_THESE, Config
from .data import NO_LABEL, Images, ImageSample, Preprocessor, as_line, open_held_out
from .inputs.reader import LabelledImage
from .inputs.splits import choose_inputs
from .loss import losses
from .model.loading import Loaded, Logits, as_trained, load_model, require_it_runs, tuned_setup
from .model.probe import collate
from .model.tiny import write_tiny
from .scores import multi_label, rejection

MOST_CLASSES_IN_MATRIX = 1000


def top_classes(
    logits: torch.Tensor, classes: list[str], count: int, is_multi_label: bool = False
) -> list[dict[str, Any]]:
    """The likeliest classes of one image. Ties go to the earlier class."""
    probabilities = logits.sigmoid() if is_multi_label else logits.softmax(dim=0)
    order = logits.argsort(descending=True, stable=True)[:count].tolist()
    return [{"class": classes[number], "probability": probabilities[number].item()} for number in order]


def _rank(logits: torch.Tensor, label: int) -> int:
    """The label's place in the order of `top_classes`, from 1, without sorting thousands of classes again."""
    logits = logits.nan_to_num(nan=torch.inf)  # where sorting puts them
    return 1 + int((logits[:label] >= logits[label]).sum() + (logits[label:] > logits[label]).sum())


def answer(logits: torch.Tensor, classes: list[str], config: Config, thresholds: list[float]) -> dict[str, Any]:
    """For one image."""
    if config.multi_label:
        return multi_label.decide(logits, classes, thresholds)
    top = top_classes(logits, classes, config.top_k)
    row = {"prediction": top[0]["class"], "top": top, "confidence": top[0]["probability"]}
    return rejection.rejecting(row, config.reject_threshold or 0) if config.reject else row


def _against_label(logits: torch.Tensor, sample: ImageSample) -> dict[str, Any]:
    if sample.label == NO_LABEL:  # under --reject
        return {"reference": NONE_OF_THESE, "reference_rank": max(len(logits), 5) + 1}
    label = torch.tensor(sample.label)
    loss = losses(logits[None], label[None]).item()
    if isinstance(sample.label, list):
        return {"loss": loss, "label_doubt": logits.where(label == 0, -logits).max().clamp(min=0).item()}
    doubt = (logits.max() - logits[label]).item()
    return {"reference_rank": _rank(logits, sample.label), "loss": loss, "label_doubt": doubt}


def evaluate(loaded: Loaded, dataset: Images, config: Config, *, scored: bool = True) -> Evaluation:
    """Every rank must call this."""
    rows: dict[int, dict[str, Any]] = {}
    thresholds, plain = multi_label.choose_thresholds(config, loaded.classes), replace(config, reject=False)
    with evaluating(loaded.model, loaded.dtype):
        for micro_batch in evaluation_batches(dataset, config):
            all_logits = Logits(loaded.model)(collate(loaded, dataset, micro_batch)[0]).cpu()
            for sample, logits in zip(micro_batch.samples, all_logits, strict=False):
                row = {"id": dataset.id(sample.index), "prediction": None, "reference": dataset.reference(sample)}
                row |= answer(logits, loaded.classes, plain, thresholds)
                rows[sample.index] = row | (_against_label(logits, sample) if scored else {})
    rows = ranks.gather_by_index(rows)
    if config.reject:
        rows = _rejecting(rows, config.reject_threshold)
    if not scored:
        return Evaluation({}, list(rows.values()))
    indices, predictions = list(rows), list(rows.values())
    wrong = [place for place, row in enumerate(predictions) if row["prediction"] != row["reference"]]
    wrong.sort(key=lambda place: -predictions[place].get("loss", 0))
    worst = [_example(place, dataset.record(indices[place]), predictions[place]) for place in wrong[: Example.SHOWN]]
    subjects = gather_subjects(indices, lambda i: Subject.of(rows[i]["reference"], [dataset.record(i).media]))
    scorer = _score_multi_label if config.multi_label else partial(score, rejects=config.reject)
    by_source = dataset.sources.scores(rows, lambda own: scorer(own, loaded.classes).scores)
    total = scorer(predictions, loaded.classes)
    return replace(total, scores=total.scores | by_source, worst=worst, subjects=subjects)


def _rejecting(rows: dict[int, dict[str, Any]], threshold: float | None) -> dict[int, dict[str, Any]]:
    if threshold is None:
        threshold = rejection.choose_threshold([*rows.values()])
        log.info("--reject-threshold %g keeps 95%% of the right answers on this data", threshold)
    return {index: rejection.rejecting(row, threshold) for index, row in rows.items()}


def _example(place: int, image: LabelledImage, row: dict[str, Any]) -> Example:
    said = ", ".join(f"{entry['class']} {entry['probability']:.0%}" for entry in row.get("top", ())[:3])
    said = f"{NONE_OF_THESE} ({said})" if row["prediction"] == NONE_OF_THESE else said
    lines = {"reference": as_line(row["reference"]), "prediction": said or as_line(row["prediction"])}
    return Example("", {name: text or "(no class)" for name, text in lines.items()}, [image.media], place)


def _score_multi_label(predictions: list[dict[str, Any]], classes: list[str]) -> Evaluation:
    scores, per_class = multi_label.score(predictions, classes)
    return Evaluation(scores, predictions, {"per_class.json": per_class}, measures=multi_label.measures(predictions))


def _measures(rows: list[dict[str, Any]]) -> dict[str, Measure]:
    first, among_five = ([100 * (row["reference_rank"] <= rank) for row in rows] for rank in (1, 5))
    true, said = ([row[key] for row in rows] for key in ("reference", "prediction"))
    return {
        "top1": Measure(first),
        "top5": Measure(among_five),
        "mean_class_top1": Measure(first, classes=true),
        "macro_f1": Measure(
            [200 * (row["prediction"] == row["reference"]) for row in rows], classes=true, predicted=said
        ),
        "loss": Measure.of_field(rows, "loss", lower_is_better=True),
    }


def score(predictions: list[dict[str, Any]], classes: list[str], *, rejects: bool = False) -> Evaluation:
    classes = [*classes, NONE_OF_THESE] if rejects and NONE_OF_THESE not in classes else classes
    numbers = {name: number for number, name in enumerate(classes)}
    cells = Counter((numbers[row["reference"]], numbers[row["prediction"]]) for row in predictions)
    samples, predicted = (Counter(row[key] for row in predictions) for key in ("reference", "prediction"))
    per_class = {
        name: {"top1": 100 * cells[number, number] / samples[name]}
        | multi_label.class_scores(cells[number, number], samples[name], predicted[name])
        for name, number in numbers.items()
        if samples[name]
    }
    measures = _measures(predictions) | (rejection.measures(predictions) if rejects else {})
    measures = {name: measure for name, measure in measures.items() if measure.arrays()[1].any()}
    scores = {name: measure.score() for name, measure in measures.items()} | {"samples": len(predictions)}
    files = {"per_class.json": per_class, "confusion.json": _confusion_file(cells, classes)}
    return Evaluation(scores, predictions, files, confusion=Confusion(classes, cells), measures=measures)


def _confusion_file(cells: Counter[tuple[int, int]], classes: list[str]) -> dict[str, Any]:
    """A row per true class; or, where that would be too large, [true, predicted, count] for each pair that occurs."""
    if len(classes) > MOST_CLASSES_IN_MATRIX:
        return {"classes": classes, "cells": [[*pair, count] for pair, count in sorted(cells.items())]}
    matrix = [[0] * len(classes) for _ in classes]
    for (true, said), count in cells.items():
        matrix[true][said] = count
    return {"classes": classes, "matrix": matrix}


def run_eval(config: Config) -> None:
    _classify(config, scored=True)


def run_predict(config: Config) -> None:
    _classify(config, scored=False)


def _classify(config: Config, *, scored: bool) -> None:
    source = resolve_source(config, write_tiny)
    classes, choice = tuned_setup(source)
    config = rejection.with_threshold(as_trained(config, source), source, can_choose=scored)
    preprocess = Preprocessor(config, source)
    dataset = (
        open_held_out(config, preprocess, classes) if scored else Images(choose_inputs(config), classes, preprocess)
    )
    folder = config.output_folder()
    loaded = load_model(config, source, classes, choice)
    require_it_runs(loaded, preprocess.blank, config)
    evaluation = evaluate(loaded, dataset, config, scored=scored)
    evaluation.write(folder, config)
    evaluation.announce(folder)
