"""The scores of outputs whose references are JSON objects."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tunebook.data.samples import DataSources
from tunebook.documents.scores.json_fields import count_fields, value_text
from tunebook.evaluation.examples import Example
from tunebook.evaluation.measures import Measure
from tunebook.evaluation.result import Evaluation
from tunebook.extraction.confidence import valid_object
from tunebook.extraction.schema import fields_of
from tunebook.extraction.values import flattened, object_in, shown
from tunebook.settings.extraction import FIELD_PREFIX, ExtractionConfig

MOST_FIELDS = 100  # with a score of their own: the commonest


def with_field_scores(
    evaluation: Evaluation,
    indices: Sequence[int],
    sources: DataSources,
    config: ExtractionConfig,
    normalise: Callable[[str], str],
    without_markup: Callable[[str], str],
) -> Evaluation:
    """It stays as it is unless every reference is an object. `indices` are those of its predictions."""
    rows, references = evaluation.predictions, []

    def plain(text: str) -> str:
        return text if object_in(text) is not None else without_markup(text)

    for row in rows:
        if (reference := object_in(plain(row["reference"] or ""))) is None:
            return evaluation
        references.append(flattened(reference))
    outputs = [valid_object(plain(row["prediction"]), not row["reached_cap"], config) for row in rows]
    said = [flattened(output or {}) for output in outputs]
    known = [field.path for field in fields_of(config.fields_schema or {})]
    counts = Counter(path for own in (*references, *said) for path in own)
    scored = {path for path, _ in counts.most_common(MOST_FIELDS)} & {*known}.union(*references)
    paths = [path for path in dict.fromkeys([*known, *counts]) if path in scored]

    def comparable(value: Any) -> Any:
        if isinstance(value, list | dict):
            return (
                [*map(comparable, value)]
                if isinstance(value, list)
                else {k: comparable(v) for k, v in flattened(value).items()}
            )
        return None if value is None else normalise(value_text(value))

    for row, output, own, wanted in zip(rows, outputs, said, references, strict=True):
        row["valid_json"] = output is not None
        differing = (path for path in wanted | own if comparable(own.get(path)) != comparable(wanted.get(path)))
        row["wrong_fields"] = [*differing] if output is not None else [*dict.fromkeys([*paths, *wanted])]

    def may_count(row: dict[str, Any]) -> bool:
        """Without a schema, JSON in a code block still has its fields."""
        return bool(row["valid_json"] or not (config.fields_schema or row["reached_cap"]))

    def measures_of(rows: Sequence[dict[str, Any]]) -> dict[str, Measure]:
        counted = [
            count_fields(*(normalise(plain(row[side])) for side in ("prediction", "reference"))) or (0, 0, 0)
            for row in rows
        ]
        return {
            "field_f1": Measure(
                [200 * own[0] * may_count(row) for own, row in zip(counted, rows, strict=True)],
                [sum(own[1:]) for own in counted],
            ),
            "valid_json": Measure([100 * row["valid_json"] for row in rows]),
            **{
                FIELD_PREFIX + path: Measure([100 * (path not in row["wrong_fields"]) for row in rows])
                for path in paths
            },
        }

    def scores_of(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
        return {name: measure.score() for name, measure in measures_of(rows).items() if measure.arrays()[1].any()}

    worst = sorted(
        (n for n, row in enumerate(rows) if row["wrong_fields"]), key=lambda n: -len(rows[n]["wrong_fields"])
    )
    scores = scores_of(rows)
    measures = {name: measure for name, measure in measures_of(rows).items() if name in scores}
    return replace(
        evaluation,
        scores=scores | evaluation.scores | scores | sources.scores(dict(zip(indices, rows, strict=True)), scores_of),
        measures=measures | evaluation.measures | measures,  # They come first, and so tell right from wrong.
        worst=[_example(evaluation, place, said[place], references[place]) for place in worst[: Example.SHOWN]],
    )


def _example(evaluation: Evaluation, place: int, said: dict[str, Any], wanted: dict[str, Any]) -> Example:
    row, known = evaluation.predictions[place], {each.place: each.pictures for each in evaluation.worst}
    pictures = known.get(place) or evaluation.subjects[place].pictures()  # The former has embedded images too.
    if not row["valid_json"]:
        cause = "cut off" if row["reached_cap"] else "not valid"
        return Example(cause, {name: row[name] for name in ("reference", "prediction")}, pictures, place)
    lines: dict[str, Any] = {}
    for path in row["wrong_fields"]:
        sure = f", with a confidence of {row['confidences'][path]:.2f}" if path in row.get("confidences", ()) else ""
        right, wrong = (shown(own.get(path)) or "(nothing)" for own in (wanted, said))
        lines[path + sure] = [(right, "right"), ("\n", ""), (wrong, "wrong")]
    return Example(f"{len(lines)} wrong field(s)", lines, pictures, place)
