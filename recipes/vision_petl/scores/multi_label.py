"""--multi-label: an image's classes, and their thresholds and scores."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tunebook import InputError, first_few, read_json
from tunebook.training import Measure

from ..config import Config


def choose_thresholds(config: Config, classes: list[str]) -> list[float]:
    """For each class, the least probability at which it is predicted."""
    if not config.thresholds:
        return [config.threshold] * len(classes)
    try:
        given = {
            name: float(entry["best_threshold"] if isinstance(entry, dict) else entry)
            for name, entry in read_json(config.thresholds).items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f"{config.thresholds} should hold {{class: threshold}}, or be a multi-label evaluation's per_class.json"
        ) from None
    if unknown := sorted(given.keys() - {*classes}):
        raise InputError(f"{config.thresholds} has classes that the model does not have: {first_few(unknown)}")
    if outside := [name for name, value in given.items() if not 0 <= value <= 1]:
        raise InputError(f"{config.thresholds}: a threshold is from 0 to 1, unlike that of {first_few(outside)}")
    return [given.get(name, config.threshold) for name in classes]


def decide(logits: torch.Tensor, classes: list[str], thresholds: Sequence[float]) -> dict[str, Any]:
    """The `confidence` is that of the least certain yes or no."""
    probabilities = logits.double().sigmoid()
    chosen = probabilities >= torch.tensor(thresholds, dtype=torch.float64)
    return {
        "prediction": [name for name, is_chosen in zip(classes, chosen.tolist(), strict=True) if is_chosen],
        "confidence": probabilities.where(chosen, 1 - probabilities).min().item(),
        "probabilities": dict(zip(classes, probabilities.tolist(), strict=True)),
    }


def measures(rows: list[dict[str, Any]]) -> dict[str, Measure]:
    pairs = [(set(row["prediction"]), set(row["reference"])) for row in rows]
    found = {
        "exact_match": Measure([100 * (said == true) for said, true in pairs]),
        "micro_f1": Measure(
            [200 * len(said & true) for said, true in pairs], [len(said) + len(true) for said, true in pairs]
        ),
        "loss": Measure.of_field(rows, "loss", lower_is_better=True),
    }
    return {name: measure for name, measure in found.items() if measure.arrays()[1].any()}


def score(rows: list[dict[str, Any]], classes: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scores, and those of each class that some image has."""
    per_class = {name: _score_class(rows, name) for name in classes if any(name in row["reference"] for row in rows)}
    means = {
        name: float(np.mean([own[key] for own in per_class.values()]))
        for name, key in (("map", "average_precision"), ("macro_f1", "f1"))
        if per_class
    }
    return means | {name: each.score() for name, each in measures(rows).items()} | {"samples": len(rows)}, per_class


def _score_class(rows: list[dict[str, Any]], name: str) -> dict[str, Any]:
    from sklearn.metrics import average_precision_score, precision_recall_curve

    true, said = (np.array([name in row[key] for row in rows]) for key in ("reference", "prediction"))
    counted = class_scores(int((true & said).sum()), int(true.sum()), int(said.sum()))
    probabilities = np.array([row["probabilities"][name] for row in rows])
    if not np.isfinite(probabilities).all():
        return counted | {"average_precision": math.nan}
    precisions, recalls, thresholds = precision_recall_curve(true, probabilities)
    f1s = (2 * precisions * recalls / np.maximum(precisions + recalls, 1e-12))[:-1]
    best = f1s.argmax()
    return counted | {
        "average_precision": 100 * float(average_precision_score(true, probabilities)),
        # Midway to the next image below, so that rounding on another device decides nothing.
        "best_threshold": float(thresholds[best] + (thresholds[best - 1] if best else 0)) / 2,
        "best_f1": 100 * float(f1s[best]),
    }


def class_scores(right: int, samples: int, predicted: int) -> dict[str, Any]:
    """Of a class with samples. One that is never predicted has a precision of 0."""
    return {
        "precision": 100 * right / max(predicted, 1),
        "recall": 100 * right / samples,
        "f1": 200 * right / (samples + predicted),
        "samples": samples,
    }
