"""The result of an evaluation, and its files."""

import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tunebook.console import USERS_TEXT, without_secrets
from tunebook.core.errors import InputError, first_few, log
from tunebook.core.files import FORMAT_VERSION, json_line, json_text, read_versioned
from tunebook.environment import is_main
from tunebook.evaluation.confidence import doubtful_places
from tunebook.evaluation.examples import Confusion, Example
from tunebook.evaluation.formatting import format_scores
from tunebook.evaluation.intervals import Interval, score_interval
from tunebook.evaluation.measures import Measure
from tunebook.evaluation.subjects import Subject
from tunebook.results import (
    DOUBTS_FILE,
    INTERVALS_KEY,
    PREDICTIONS_FILE,
    SAMPLES_FILE,
    SCORES_FILE,
    remove_results,
    write_results,
)
from tunebook.settings.common import ModelSettings

# The version of the scores' formulas, and the scores that differ from those of the version before.
FORMULAS, REVISED_SCORES = 2, ("teds", "edit_distance", "field_f1", "iou")


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, Any]  # flat, with rates in percent; empty for unlabelled input
    # One per sample, with its id, prediction and any reference. A `confidence` and a `label_doubt` are reported too.
    predictions: list[dict[str, Any]]
    files: dict[str, Any] = field(default_factory=dict)  # further JSON files, by name
    # For the report.
    worst: list[Example] = field(default_factory=list)
    confusion: Confusion | None = None
    # For intervals and `tunebook diff`, in the order of the predictions. The first measure tells right from wrong.
    measures: dict[str, Measure] = field(default_factory=dict)
    subjects: list[Subject] = field(default_factory=list)
    rules: dict[str, Any] = field(default_factory=dict)  # the settings that decide what counts as right
    formulas: int = FORMULAS

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        if not (groups := [subject.group for subject in self.subjects]):
            return {}
        found = {name: score_interval(measure, groups) for name, measure in self._finite_measures().items()}
        return {name: interval for name, interval in found.items() if interval}

    def _finite_measures(self) -> dict[str, Measure]:
        return {name: measure for name, measure in self.measures.items() if math.isfinite(sum(measure.values))}

    @property
    def main_measure(self) -> Measure:
        return next(iter(self.measures.values()))

    def title(self, place: int) -> str:
        return self.subjects[place].title(str(self.predictions[place]["id"]))

    def doubtful(self) -> list[int]:
        """The places of the predictions whose references are most likely wrong, in that order."""
        return doubtful_places(self.predictions, self.main_measure) if self.measures else []

    def texts(self, config: ModelSettings | None = None) -> dict[str, str]:
        """Its files, by name. They record the model in `config`, and its settings that shape the scores."""
        texts = {PREDICTIONS_FILE: "".join(map(json_line, self.predictions))}
        texts |= {name: json_text(content) for name, content in self.files.items()}
        if self.measures:
            measures = {name: vars(measure) for name, measure in self._finite_measures().items()}
            settings = config.values(config.scoring()) if config else {}
            settings |= {"load": without_secrets(config.load)} if config and config.load else {}
            settings |= config.values(("server", "server_model")) if config and getattr(config, "server", None) else {}
            samples = {
                "format_version": FORMAT_VERSION,
                "formulas": self.formulas,
                "rules": self.rules,
                "settings": settings,
            }
            samples |= {"measures": measures, "subjects": [*map(vars, self.subjects)]}
            doubts = (self.predictions[place] | {"files": self.subjects[place].files} for place in self.doubtful())
            texts |= {SAMPLES_FILE: json_line(samples), DOUBTS_FILE: "".join(map(json_line, doubts))}
        if self.scores:
            texts[SCORES_FILE] = json_text(self.scores | ({INTERVALS_KEY: self.intervals} if self.measures else {}))
        return texts

    def write(self, folder: Path, config: ModelSettings | None = None) -> None:
        if not is_main():
            return
        texts = self.texts(config)
        if not self.measures:
            remove_results(folder, texts)  # An earlier evaluation's would seem to be of these predictions.
        write_results(folder, texts)

    @classmethod
    def read(cls, folder: Path) -> "Evaluation":
        """The scores, predictions, measures and subjects of one that had measures."""
        stored, scores = read_versioned(folder / SAMPLES_FILE), read_versioned(folder / SCORES_FILE)
        try:
            with (folder / PREDICTIONS_FILE).open("rb") as file:
                pairs = [*zip(map(json.loads, file), stored["subjects"], strict=True)]
            return cls(
                {name: value for name, value in scores.items() if name != INTERVALS_KEY},
                [row for row, _ in pairs],
                measures={name: Measure(**measure) for name, measure in stored["measures"].items()},
                subjects=[Subject(**subject) for _, subject in pairs],
                rules=stored["rules"],
                formulas=stored.get("formulas", 1),
            )
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{folder / PREDICTIONS_FILE} is missing, or does not go with {SAMPLES_FILE}") from None

    def announce(self, folder: Path, shown: int = 5) -> None:
        """Prints the first few predictions, the scores and where they are."""
        if not is_main():
            return
        for row in self.predictions[:shown]:
            reference = f"  (reference: {row['reference']!r:.100})" if row.get("reference") is not None else ""
            cut = "  (cut off by --max-new-tokens)" * bool(row.get("reached_cap"))
            log.info("%s: %s%s%s", row["id"], f"{row['prediction']!r:.300}", cut, reference, extra=USERS_TEXT)
        if self.scores:
            log.info("scores: %s (in %s)", format_scores(self.scores, self.intervals), folder / SCORES_FILE)
        if doubtful := self.doubtful():
            names = first_few([*map(self.title, doubtful)], 3)
            log.info("the labels most likely to be wrong are those of %s (in %s)", names, folder / DOUBTS_FILE)
        log.info("%d prediction(s) are in %s", len(self.predictions), folder / PREDICTIONS_FILE)
