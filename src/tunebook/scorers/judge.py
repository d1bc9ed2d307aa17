"""Applies the chosen scorers to the outputs for some records."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from tunebook.console import format_table
from tunebook.conversations.answers import is_still_thinking
from tunebook.core.errors import InputError, log
from tunebook.data.fields import Fields
from tunebook.data.media import file_of
from tunebook.data.rows import Row
from tunebook.data.selection import Selection
from tunebook.documents.layout import FINDINGS
from tunebook.evaluation.examples import Example
from tunebook.evaluation.measures import Measure
from tunebook.evaluation.result import Evaluation
from tunebook.extraction.schema import require_usable
from tunebook.extraction.scores import with_field_scores
from tunebook.hardware import ranks
from tunebook.scorers.answer import Answer
from tunebook.scorers.built_in import Scorer, built_in
from tunebook.scorers.checks import CHECKS, read_checks
from tunebook.scorers.own import own_scorer
from tunebook.settings.extraction import ExtractionConfig
from tunebook.settings.rewards import REWARD, Choice, RewardConfig

METRICS = "metrics"  # in a prediction
ROWS_TRIED, LOOP_REPEATS = 20, 30
NEEDED = {"teds": "a table in its reference", "fields": "a JSON object as its reference", "checks": "checks"}
NEEDED |= {"iou": "a box in its reference"}


def take_scorer_fields(fields: Fields, config: RewardConfig) -> None:
    """For the end of a reader, so that the log does not list as unused what a scorer reads."""
    if any(choice.name == CHECKS for choice in config.scorers):
        read_checks(fields.take(CHECKS))
    if any(choice.file for choice in config.scorers):
        for name in fields.keys() - {"group"}:  # The split reads that one later.
            del fields[name]


@dataclass(frozen=True)
class Judge:
    """A recipe's way from its records and outputs to what scorers take."""

    records: Selection[Any]
    config: ExtractionConfig
    reference_of: Callable[[Any], str | None]  # given a record, and without any reasoning
    split_markup: Callable[[str], tuple[str, Sequence[Sequence[float]]]]  # to the plain text and the boxes
    normalise: Callable[[str], str]

    @cached_property
    def has_references(self) -> bool:
        """Whether an evaluation of these records can give the usual scores."""
        if not self.config.scorers:
            return True
        lacking = sum(self.reference_of(self.records[index]) is None for index in range(len(self.records)))
        if lacking:
            level = logging.INFO if lacking == len(self.records) else logging.WARNING
            log.log(level, "%d row(s) have no reference, so only the scorers that you named are reported", lacking)
        return not lacking

    @cached_property
    def _functions(self) -> dict[str, Scorer]:
        seconds, chosen = self.config.scorer_seconds, self.config.scorers
        return built_in(self.normalise) | {name: own_scorer(file, name, seconds) for name, _, file in chosen if file}

    @property
    def _empty(self) -> tuple[str, bool]:
        """Under a schema, a scorer may count on an output that has stopped to follow it."""
        return "", not self.config.fields_schema

    def _answer(self, raw: str, stopped: bool = True) -> Answer:
        text, boxes = self.split_markup("" if is_still_thinking(raw) else raw)
        return Answer(self.normalise(text), raw, boxes, stopped)

    def _row(self, index: int) -> Row:
        row = {name: value for name, value in self.records.fields(index).items() if name != FINDINGS}
        reference = self.reference_of(self.records[index])
        files = [each.absolute() for each in map(file_of, self.records.images(index)) if isinstance(each, Path)]
        return (
            {"files": files}
            | row
            | {"reference": row.get("reference") if reference is None else self._answer(reference)}
        )

    def score(
        self, index: int, outputs: Sequence[tuple[str, bool]], choices: Sequence[Choice]
    ) -> list[dict[str, float]]:
        """For each text, and whether it stopped: the values of the scorers that apply to this record."""
        row, functions = self._row(index), self._functions
        try:
            answers = {output: self._answer(*output) for output in outputs}
            found = {key: {each.name: functions[each.name](answers[key], row) for each in choices} for key in answers}
        except InputError as error:
            raise InputError(f"{self.records.where(index)} (id {self.records.id(index)}): {error}") from None
        return [{name: value for name, value in found[each].items() if value is not None} for each in outputs]

    def rehearse(self, *, training: bool) -> None:
        """Before any weights load: the user's functions run, and every other scorer applies to some row."""
        require_usable(self.config)
        choices = self.config.rewards if training else [*map(Choice.of, self.config.metric)]
        for choice in choices if len(self.records) else ():
            outputs = [(reference, True) if (reference := self.reference_of(self.records[0])) else self._empty]
            if not any(self.score(index, outputs, [choice])[0] for index in range(len(self.records))):
                needed = NEEDED.get(choice.name, "a reference")
                raise InputError(
                    f"the scorer {choice.name} applies to no row of {self.records.path}: none has {needed}"
                )

    def show_examples(self, *, training: bool) -> None:
        """For `check`: what each scorer gives the reference, an empty output and a loop."""
        choices = self.config.rewards if training else self.config.scorers
        kinds: dict[str, list[dict[str, float]]] = {"the reference": [], "an empty output": [], "a loop": []}
        for index in (indices := self.records.some(ROWS_TRIED)) if choices else ():
            reference = self.reference_of(self.records[index])
            loop = ((reference or "the same again")[:20] + " ") * LOOP_REPEATS
            outputs = {} if reference is None else {"the reference": (reference, True)}
            outputs |= {"an empty output": self._empty, "a loop": (loop, False)}
            for kind, scores in zip(outputs, self.score(index, [*outputs.values()], choices), strict=True):
                kinds[kind].append(self._with_reward(scores))
        if names := [*dict.fromkeys(name for scores in kinds["a loop"] for name in scores)]:
            rows = [(name, *(_mean_of(name, own) for own in kinds.values())) for name in names]
            log.info("%s", format_table((f"the mean over {len(indices)} row(s) for", *kinds), rows))

    def badness(self, index: int, text: str, stopped: bool) -> float:
        """For `pairs`: how far the sum of the metrics lies below the reference's."""
        outputs, choices = [(self.reference_of(self.records[index]) or "", True), (text, stopped)], self.config.scorers
        best, own = (total(scores, choices) for scores in self.score(index, outputs, choices))
        return best - own

    def _with_reward(self, scores: dict[str, float]) -> dict[str, float]:
        applies = any(choice.name in scores for choice in self.config.rewards)
        return scores | {REWARD: total(scores, self.config.rewards)} if applies else scores

    def added_to(self, evaluation: Evaluation, indices: Sequence[int]) -> Evaluation:
        """With the scorers' values in percent, and any fields' scores. Every rank must call this.

        `indices` are those of its predictions.
        """
        evaluation = with_field_scores(
            evaluation,
            indices,
            self.records.sources,
            self.config,
            self.normalise,
            lambda text: self.split_markup(text)[0],
        )
        rows = dict(zip(indices, evaluation.predictions, strict=True))
        if not (choices := self.config.scorers):
            return evaluation

        def own_share() -> dict[int, dict[str, float]]:
            own = indices[ranks.rank() :: ranks.world_size()]
            return {n: self.score(n, [(rows[n]["prediction"], not rows[n]["reached_cap"])], choices)[0] for n in own}

        for share in ranks.together(own_share):
            for index, scores in share.items():
                rows[index][METRICS] = {name: 100 * value for name, value in self._with_reward(scores).items()}
        measures = evaluation.measures | _measures(evaluation.predictions)
        scores = evaluation.scores | _scores(evaluation.predictions) | self.records.sources.scores(rows, _scores)
        evaluation = replace(evaluation, scores=scores, measures=measures)
        if self.has_references or not measures:
            return evaluation
        counts = {"cap_rate": 100 * fmean(row["reached_cap"] for row in rows.values()), "samples": len(rows)}
        return replace(evaluation, scores=scores | counts, worst=_worst(evaluation))


def total(scores: Mapping[str, float], choices: Sequence[Choice]) -> float:
    return sum(weight * scores.get(name, 0) for name, weight, _ in choices)


def _mean_of(name: str, scores: Sequence[Mapping[str, float]]) -> str:
    values = [each[name] for each in scores if name in each]
    return f"{fmean(values):.3g}" if values else "-"


def _measures(predictions: Sequence[Row]) -> dict[str, Measure]:
    own = [row[METRICS] for row in predictions]
    return {name: Measure.of_field(own, name) for name in dict.fromkeys(name for each in own for name in each)}


def _scores(predictions: Sequence[Row]) -> dict[str, float]:
    return {name: measure.score() for name, measure in _measures(predictions).items()}


def _worst(evaluation: Evaluation) -> list[Example]:
    name, rows = next(iter(evaluation.measures)), evaluation.predictions
    values = {place: row[METRICS][name] for place, row in enumerate(rows) if name in row[METRICS]}
    examples = []
    for place in sorted(values, key=values.__getitem__)[: Example.SHOWN]:
        subject = evaluation.subjects[place]
        lines: dict[str, Any] = {"question": subject.question} if subject.question else {}
        lines["prediction"] = rows[place]["prediction"]
        examples.append(Example(f"{name} {values[place]:.1f}", lines, subject.pictures(), place))
    return examples
