"""--reject: the answer "none of these", its threshold, and its scores."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook import InputError, read_json, write_json
from tunebook.hardware import ranks
from tunebook.sources import Source
from tunebook.training import Evaluation, Measure

from ..config import NONE_OF_THESE, Config
from ..model.backbone import describe

THRESHOLD_KEY = "reject_threshold"  # in an export's tuning.json or config.json
REJECTED_SHARE = 0.05  # of the right answers


def choose_threshold(rows: list[dict[str, Any]]) -> float:
    """The highest confidence that at least 95% of the right answers reach. Without any, none can be trusted."""
    right = sorted(row["confidence"] for row in rows if row["top"][0]["class"] == row["reference"]) or [1.0]
    # Just below that image's, so that rounding on another device decides nothing.
    return round(right[int(REJECTED_SHARE * len(right))] - 1e-4, 5)


def require_threshold_source(config: Config, *, has_validation: bool) -> None:
    """For training."""
    _require_effect(config)
    if config.reject and config.reject_threshold is None and not has_validation:
        raise InputError("--reject chooses its threshold on validation data: give --eval-data-path or a --val-ratio")


def _require_effect(config: Config) -> None:
    if config.reject_threshold is not None and not config.reject:
        raise InputError("--reject-threshold has no effect without --reject. To drop a run's own, give it as None")


def store_threshold(export: Path, evaluation: Evaluation | None, config: Config) -> None:
    """Every run with validation data keeps one, so that --reject can be asked for later."""
    if evaluation and not config.multi_label and ranks.is_main():
        path = export / "tuning.json"
        write_json(path, read_json(path) | {THRESHOLD_KEY: choose_threshold(evaluation.predictions)})


def stored_threshold(source: Source) -> float | None:
    found = source.tuning.get(THRESHOLD_KEY) if source.tuning else getattr(describe(source.folder), THRESHOLD_KEY, None)
    if not isinstance(found, int | float | None):
        raise InputError(f"{source.name}: its {THRESHOLD_KEY} is {found!r:.40}, which is no number")
    return found


def with_threshold(config: Config, source: Source, *, can_choose: bool = False) -> Config:
    """With --reject, the model's own unless the flags give one. An evaluation `can_choose` one on its data."""
    _require_effect(config)
    if not config.reject or config.reject_threshold is not None:
        return config
    if (stored := stored_threshold(source)) is None and not can_choose:
        raise InputError(
            f"{source.name} has no threshold for --reject. `eval --reject --eval-data-path VALIDATION` chooses one; "
            "give that as --reject-threshold"
        )
    return replace(config, reject_threshold=stored)


def rejecting(row: dict[str, Any], threshold: float) -> dict[str, Any]:
    """An answer or an evaluated row, as if "none of these" were a class that comes first below the threshold."""
    if row["confidence"] >= threshold:
        return row
    rank = 1 if row.get("reference") == NONE_OF_THESE else row.get("reference_rank", 0) + 1
    return row | {"prediction": NONE_OF_THESE} | ({"reference_rank": rank} if "reference_rank" in row else {})


def measures(rows: list[dict[str, Any]]) -> dict[str, Measure]:
    """How often it rejects the images of the model's classes, and those of others."""
    found = {}
    for name, is_known in (("known_rejected", True), ("unknown_rejected", False)):
        counted = [(row["reference"] != NONE_OF_THESE) == is_known for row in rows]
        values = [100 * (own and row["prediction"] == NONE_OF_THESE) for own, row in zip(counted, rows, strict=True)]
        if any(counted):
            found[name] = Measure(values, [*map(int, counted)], lower_is_better=is_known)
    return found
