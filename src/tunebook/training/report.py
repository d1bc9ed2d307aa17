"""report.html, from a run's folder and its latest evaluation."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

from markupsafe import Markup

from tunebook.core.errors import InputError
from tunebook.core.files import read_json, write_text
from tunebook.core.model_files import ARGS_FILE
from tunebook.evaluation.confidence import acceptances, held_out_acceptances
from tunebook.evaluation.examples import Confusion, Example
from tunebook.evaluation.pages import chart
from tunebook.evaluation.pages.render import as_text, render
from tunebook.evaluation.result import Evaluation
from tunebook.results import DOUBTS_FILE, INTERVALS_KEY
from tunebook.settings.extraction import FIELD_PREFIX
from tunebook.sources.run_files import BEFORE_FOLDER
from tunebook.training.metrics import Line, read_metrics, scores_in

# Any other number in the metrics goes by its own name.
TITLES = {
    "reward": "Mean reward",
    "equal_groups": "Percent of groups with equal rewards",
    "output_tokens": "Tokens in an output",
    "loss": "Training loss",
    "margin": "Margin of the chosen answers",
    "ranked_rightly": "Percent of pairs ranked rightly",
    "chosen_log_probability": "Log-probability of a chosen token",
    "rejected_log_probability": "Log-probability of a rejected token",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "samples_per_s": "Samples per second",
    "peak_memory_gib": "Peak memory in GiB",
}
MOST_CLASSES = 30
LEAST_POINTS = 3  # A line through two scores says no more than the table does.
SECONDS_BETWEEN_WRITES, LARGEST_SHARE_OF_TIME = 30, 0.005


class Report:
    """For rank 0."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._samples, self._due = folder, Markup(), 0.0
        self.groups: tuple[int, Callable[[], list[Example]]] = 0, list  # of a step of GRPO

    def show(self, evaluation: Evaluation, step: int) -> None:
        """Its part of the page is kept, since reading its images takes time."""
        error_rates = read_json(self._folder / ARGS_FILE)["settings"].get("error_rates", ())
        before: dict[str, Any] = {}
        with suppress(InputError):
            earlier = Evaluation.read(self._folder / BEFORE_FOLDER) if step else Evaluation({}, [])
            before = {each.key: row for each, row in zip(earlier.subjects, earlier.predictions, strict=True)}
        page = render(
            "samples.jinja",
            step=step,
            worst=[_with_context(example, evaluation, before) for example in evaluation.worst],
            doubtful=[_doubt(evaluation, place) for place in evaluation.doubtful()[: Example.SHOWN]],
            doubts_file=DOUBTS_FILE,
            acceptance=_acceptance(evaluation, error_rates),
            by_field=_acceptance_by_field(evaluation, error_rates),
            error_rates=error_rates,
            confusion=evaluation.confusion and _most_confused(evaluation.confusion),
            all_classes=len(evaluation.confusion.classes) if evaluation.confusion else 0,
        )
        self._samples = Markup(page)
        self._due = 0.0

    def write_if_due(self) -> None:
        """During the run. A full disk is reported by what needs the room."""
        if (start := monotonic()) >= self._due:
            with suppress(OSError):
                self.write()
            self._due = monotonic() + max(SECONDS_BETWEEN_WRITES, (monotonic() - start) / LARGEST_SHARE_OF_TIME)

    def write(self) -> None:
        lines, args = read_metrics(self._folder / "metrics.jsonl"), read_json(self._folder / ARGS_FILE)
        comparable = (line for line in lines if scores_in(line) and line.get("eval_set", 0) == args.get("eval_set", 0))
        evaluations = sorted(comparable, key=lambda line: line["step"])
        scores = {line["step"]: scores_in(line) for line in evaluations}
        intervals = {line["step"]: line.get(INTERVALS_KEY, {}) for line in evaluations}
        page = render(
            "report.jinja",
            name=self._folder.resolve().name,
            args=args,
            parameters=read_json(self._folder / "parameters.json"),
            steps_done=max((line["step"] for line in lines), default=0),
            charts=[*_score_charts(scores, intervals), *_training_charts(lines, args.get("sources", ()))],
            scores=scores,
            intervals=intervals,
            score_names=list(dict.fromkeys(name for own in scores.values() for name in own)),
            samples=self._samples,
            groups_step=self.groups[0],
            groups=self.groups[1](),
        )
        write_text(self._folder / "report.html", page)


def _training_charts(lines: list[Line], sources: Sequence[str]) -> list[chart.Chart]:
    titles, series = TITLES | {f"loss/{name}": f"Loss on {name}" for name in sources}, defaultdict(list)
    for line in (line for line in lines if not scores_in(line)):
        for key in line.keys() - {"step"}:
            if isinstance(line[key], int | float):
                series[key].append((line["step"], line[key]))
    keys = [*(key for key in titles if key in series), *sorted(series.keys() - titles.keys())]
    return [chart.line_chart(titles.get(key, key), series[key]) for key in keys]


def _score_charts(scores: Mapping[int, Line], intervals: Mapping[int, Line]) -> list[chart.Chart]:
    charts = []
    for name in dict.fromkeys(name for own in scores.values() for name in own):
        pairs = [(step, own[name]) for step, own in scores.items() if isinstance(own.get(name), int | float)]
        if len(pairs) >= LEAST_POINTS:
            bars = {step: own[name] for step, own in intervals.items() if name in own}
            charts.append(chart.line_chart(f"Held-out {name}", pairs, bars))
    return charts


def _with_context(example: Example, evaluation: Evaluation, before: Mapping[str, Any]) -> Example:
    if example.place is None or not evaluation.subjects:
        return example
    earlier = before.get(evaluation.subjects[example.place].key)
    lines = example.lines | ({"before training": as_text(earlier["prediction"])} if earlier else {})
    return replace(
        example, title=": ".join(filter(None, (evaluation.title(example.place), example.title))), lines=lines
    )


def _doubt(evaluation: Evaluation, place: int) -> Example:
    row, subject = evaluation.predictions[place], evaluation.subjects[place]
    lines: dict[str, Any] = {"question": subject.question} if subject.question else {}
    lines |= {name: as_text(row[name]) for name in ("reference", "prediction")}
    return Example(f"{evaluation.title(place)}: doubt {row['label_doubt']:.1f}", lines, subject.pictures())


def _acceptance(evaluation: Evaluation, error_rates: Sequence[float]) -> dict[str, Any] | None:
    if not (evaluation.measures and all("confidence" in row for row in evaluation.predictions)):
        return None
    name, measure = next(iter(evaluation.measures)), evaluation.main_measure
    if (measure.errors() < 0).any():  # A user's scorer need not be a rate.
        return None
    confidences = [row["confidence"] for row in evaluation.predictions]
    groups = [subject.group for subject in evaluation.subjects] or [*map(str, range(len(confidences)))]
    curve = [(choice.share, choice.error_rate) for choice in acceptances(confidences, measure)]
    return {
        "error": name if measure.lower_is_better else f"100 − {name}",
        "rows": held_out_acceptances(confidences, measure, groups, error_rates),
        "chart": chart.line_chart("Error rate of those accepted", curve, x_label="percent accepted"),
    }


def _acceptance_by_field(evaluation: Evaluation, error_rates: Sequence[float]) -> dict[str, Any]:
    """An output that has failed has no confidence, and comes last."""
    rows, groups = evaluation.predictions, [subject.group for subject in evaluation.subjects]
    found = {}
    for name, measure in evaluation.measures.items() if any(row.get("confidences") for row in rows) else ():
        if (path := name.removeprefix(FIELD_PREFIX)) != name:
            confidences = [row["confidences"].get(path, 0) for row in rows]
            found[path] = held_out_acceptances(confidences, measure, groups, error_rates)
    return {path: choices for path, choices in found.items() if choices}


def _most_confused(confusion: Confusion) -> Confusion:
    cells = confusion.counts
    if not isinstance(cells, Mapping):
        cells = {(true, said): count for true, row in enumerate(cells) for said, count in enumerate(row) if count}
    errors = [0] * len(confusion.classes)
    for (true, said), count in cells.items():
        if true != said:
            errors[true] += count
            errors[said] += count
    kept = sorted(sorted(range(len(errors)), key=lambda number: -errors[number])[:MOST_CLASSES])
    rows = [[cells.get((true, said), 0) for said in kept] for true in kept]
    return Confusion([confusion.classes[number] for number in kept], rows)
