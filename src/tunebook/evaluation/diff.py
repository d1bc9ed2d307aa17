"""`tunebook diff`: compares evaluations of the same samples, from their files alone."""

import json
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np

from tunebook.console import format_table
from tunebook.core.errors import InputError, first_few, log
from tunebook.core.files import json_text, make_output_folder, read_versioned
from tunebook.core.model_files import ARGS_FILE
from tunebook.evaluation.examples import Example
from tunebook.evaluation.formatting import format_interval, format_number
from tunebook.evaluation.intervals import difference_interval
from tunebook.evaluation.measures import Measure
from tunebook.evaluation.pages.curves import overlaid_curves
from tunebook.evaluation.pages.render import as_text, render
from tunebook.evaluation.result import REVISED_SCORES, Evaluation
from tunebook.results import SAMPLES_FILE, SCORES_FILE, write_results
from tunebook.settings.marks import flag
from tunebook.sources.run_files import BEFORE_FOLDER, is_run

SHOWN = 24
LEAST_CHANGED = 6  # groups. Five all go the same way by chance in 6% of cases.
SCORE_AGAIN = "Score each model with `eval --load MODEL --eval-data-path DATA --save FOLDER`, and compare those folders"


@dataclass(frozen=True)
class _Comparison:
    """Of one evaluation with A."""

    letter: str
    basis: str
    table: list[tuple[str, ...]]
    main_score: str
    examples: dict[str, tuple[int, list[Example]]]  # by verdict: how many changed so, and those that changed most
    summary: dict[str, Any]


def diff(given: Sequence[Path], save: Path) -> None:
    """Each is compared with the first. One alone is a run, whose last evaluation is compared with its first."""
    if len(given) > len(ascii_uppercase):
        raise InputError(f"diff takes at most {len(ascii_uppercase)} runs")
    is_alone, evaluations = len(given) == 1, [*map(_read, given)]
    if is_alone and not (given[0] / BEFORE_FOLDER / SAMPLES_FILE).is_file():
        raise InputError(f"{given[0]} has no predictions from before training (see --eval-first). {SCORE_AGAIN}")
    folders = [given[0] / BEFORE_FOLDER, *given] if is_alone else [*given]
    evaluations = [_read(folders[0]), *evaluations] if is_alone else evaluations
    named = dict(zip(ascii_uppercase, folders, strict=False))
    # With --eval-generate, only some samples were answered before training.
    comparisons = [
        _compare_with_first(evaluations[0], own, (folders[0], named[letter]), letter, may_lack=is_alone)
        for letter, own in zip([*named][1:], evaluations[1:], strict=True)
    ]
    are_alike = len({len(each.subjects) for each in evaluations}) == 1  # A source's score is of all its samples.
    by_source = [
        (name, *(format_number(each.scores.get(name, "")) for each in evaluations))
        for name in dict.fromkeys(name for each in evaluations for name in each.scores)
        if are_alike and "/" in name and name.rpartition("/")[2] in evaluations[-1].measures
    ]
    page = render(
        "diff.jinja", named=named, comparisons=comparisons, by_source=by_source, curves=overlaid_curves(named)
    )
    first, *others = (each.summary for each in comparisons)
    summary = first | ({"others": others} if others else {})
    write_results(make_output_folder(save), {"diff.html": page, "diff.json": json_text(summary)})

    for each in comparisons:
        letter, table, counts = each.letter, each.table, (count for count, _ in each.examples.values())
        log.info(
            "A is %s, and %s is %s: %s\n%s",
            folders[0],
            letter,
            named[letter],
            each.basis,
            format_table(table[0], table[1:]),
        )
        for name, values in each.summary["settings"].items():
            log.info(
                "%s is %s in A, and %s in %s", name, *(json.dumps(own, ensure_ascii=False) for own in values), letter
            )
        log.info("by %s, %d sample(s) got better and %d worse", each.main_score, *counts)
    if by_source:
        log.info("%s", format_table(("by source", *named), by_source))
    log.info("they are shown in %s", save / "diff.html")


def _compare_with_first(
    a: Evaluation, b: Evaluation, folders: tuple[Path, Path], letter: str, *, may_lack: bool
) -> _Comparison:
    if differing := [flag(name) for name in a.rules.keys() & b.rules.keys() if a.rules[name] != b.rules[name]]:
        raise InputError(f"these were scored by different rules: {', '.join(sorted(differing))}. {SCORE_AGAIN}")
    if revised := [name for name in REVISED_SCORES if name in a.measures and a.formulas != b.formulas]:
        log.info("%s had other formulas in one of these, and cannot be compared. %s", ", ".join(revised), SCORE_AGAIN)
        a = replace(a, measures={name: a.measures[name] for name in a.measures if name not in revised})
    a, b = _paired(a, b, folders, may_lack=may_lack)

    groups = [subject.group for subject in b.subjects]
    scores = {name: _compare(a.measures[name], b.measures[name], groups) for name in b.measures if name in a.measures}
    if not scores:
        raise InputError(f"{folders[0]} and {folders[1]} have no score in common")
    main_score, settings = next(iter(scores)), _different_settings(*folders)
    changes = _changes(a.measures[main_score], b.measures[main_score])
    ids = {verdict: [b.predictions[place]["id"] for place in places] for verdict, places in changes.items()}
    titles = "score", "A", letter, f"{letter} - A", "95% interval", f"{letter} is"
    return _Comparison(
        letter,
        f"{len(groups)} samples of {len(set(groups))} documents, images or passages",
        [titles, *(_cells(name, own) for name, own in scores.items())],
        main_score,
        {
            verdict: (len(own), [_example(a, b, place, letter) for place in own[:SHOWN]])
            for verdict, own in changes.items()
        },
        {"a": folders[0], "b": folders[1], "samples": len(groups), "scores": scores, "settings": settings} | ids,
    )


def _read(folder: Path) -> Evaluation:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    if not (folder / SCORES_FILE).is_file():
        raise InputError(
            f"{folder} has no {SCORES_FILE}: name a run that has finished with evaluation data, or `eval`'s"
        )
    if not (folder / SAMPLES_FILE).is_file():
        raise InputError(f"{folder} has no {SAMPLES_FILE}. {SCORE_AGAIN}")
    return Evaluation.read(folder)


def _paired(a: Evaluation, b: Evaluation, folders: tuple[Path, Path], *, may_lack: bool) -> tuple[Evaluation, ...]:
    """In one order. Samples are matched by their content and reference, so ids and the order of rows may differ."""
    unmatched: dict[str, deque[int]] = defaultdict(deque)
    for place, subject in enumerate(b.subjects):
        unmatched[subject.key].append(place)
    places = [unmatched[subject.key].popleft() if unmatched[subject.key] else None for subject in a.subjects]
    only_a = [a.title(own) for own, place in enumerate(places) if place is None]
    only_b = [] if may_lack else [b.title(place) for rest in unmatched.values() for place in rest]
    shared = [own for own, place in enumerate(places) if place is not None]
    if (only_a or only_b) and shared and (added := _added_classes(a, b)):
        counts = len(shared), len(only_a), len(only_b)
        log.info("only one has %s, so the %d samples of both are compared, without %d of A and %d of B", added, *counts)
    elif only_a or only_b:
        lacking = [
            f"{len(titles)} sample(s) are only in {folder}: {first_few(titles, 3)}"
            for folder, titles in zip(folders, (only_a, only_b), strict=True)
            if titles
        ]
        raise InputError(f"these were scored on different samples or references. {'. '.join(lacking)}. {SCORE_AGAIN}")
    return _only(a, shared), _only(b, [place for place in places if place is not None])


def _only(whole: Evaluation, kept: list[int]) -> Evaluation:
    measures = {name: measure.at(kept) for name, measure in whole.measures.items()}
    rows, subjects = [whole.predictions[place] for place in kept], [whole.subjects[place] for place in kept]
    return Evaluation({}, rows, measures=measures, subjects=subjects)


def _added_classes(a: Evaluation, b: Evaluation) -> str:
    """The classes that only one of two classifiers was scored on. A multi-label one gives each a probability."""
    first, second = (
        {name for measure in own.measures.values() for name in measure.classes or ()}
        | {*own.predictions[0].get("probabilities", ())}
        for own in (a, b)
    )
    return first_few(sorted(first ^ second)) if first and second else ""


def _compare(a: Measure, b: Measure, groups: list[str]) -> dict[str, Any]:
    interval, verdict = difference_interval(a, b, groups), "not clearly different"
    if interval and (interval[0] > 0 or interval[1] < 0):
        verdict = "better" if (interval[1] < 0) == b.lower_is_better else "worse"
        changed = (a.arrays()[0] != b.arrays()[0]) | (a.arrays()[1] != b.arrays()[1])
        if len(set(np.array(groups)[changed])) < LEAST_CHANGED:
            has_few_groups = len(set(groups)) < min(LEAST_CHANGED, len(groups))
            verdict = "too few documents to tell" if has_few_groups else "too few changed to tell"
    return {"a": a.score(), "b": b.score(), "difference": b.score() - a.score(), "interval": interval, "b_is": verdict}


def _cells(name: str, own: dict[str, Any]) -> tuple[str, ...]:
    numbers = format_number(own["a"]), format_number(own["b"]), f"{own['difference']:+.4g}"
    return name, *numbers, format_interval(own["interval"]) or "too few groups", own["b_is"]


def _different_settings(*folders: Path) -> dict[str, tuple[Any, Any]]:
    """Two runs have all theirs. Any evaluation has those that shape its scores."""
    file = ARGS_FILE if all(map(is_run, folders)) else SAMPLES_FILE
    a, b = (read_versioned(folder / file)["settings"] for folder in folders)
    return {flag(name): (a[name], b[name]) for name in a if name in b and a[name] != b[name] and name != "save"}


def _changes(a: Measure, b: Measure) -> dict[str, list[int]]:
    """The samples' places, with those that move the score most first."""
    gains = a.errors() - b.errors()
    order = np.argsort(-abs(gains), kind="stable")
    return {"better": order[gains[order] > 1e-9].tolist(), "worse": order[gains[order] < -1e-9].tolist()}


def _example(a: Evaluation, b: Evaluation, place: int, letter: str) -> Example:
    subject = b.subjects[place]
    lines: dict[str, Any] = {"question": subject.question} if subject.question else {}
    if (reference := b.predictions[place]["reference"]) is not None:
        lines["reference"] = as_text(reference)
    lines |= {name: as_text(own.predictions[place]["prediction"]) for name, own in (("A", a), (letter, b))}
    return Example(b.title(place), lines, subject.pictures() or a.subjects[place].pictures())
