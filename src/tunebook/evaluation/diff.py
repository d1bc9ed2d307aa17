"""`tunebook diff`: compares two evaluations of the same samples, from their files alone."""

import json
from collections import defaultdict, deque
from dataclasses import replace
from pathlib import Path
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
from tunebook.evaluation.pages.render import as_text, render
from tunebook.evaluation.result import REVISED_SCORES, Evaluation
from tunebook.results import SAMPLES_FILE, SCORES_FILE, write_results
from tunebook.settings.marks import flag
from tunebook.sources.run_files import BEFORE_FOLDER, is_run

SHOWN = 24
LEAST_CHANGED = 6  # groups. Five all go the same way by chance in 6% of cases.
SCORE_AGAIN = "Score each model with `eval --load MODEL --eval-data-path DATA --save FOLDER`, and compare those folders"


def diff(first: Path, second: Path | None, save: Path) -> None:
    """Without `second`, `first` is a run, whose evaluation before training is compared with its last."""
    folders = (first, second) if second else (first / BEFORE_FOLDER, first)
    b = _read(folders[1])
    if not second and not (folders[0] / SAMPLES_FILE).is_file():
        raise InputError(f"{first} has no predictions from before training (see --eval-first). {SCORE_AGAIN}")
    a = _read(folders[0])
    if differing := [flag(name) for name in a.rules.keys() & b.rules.keys() if a.rules[name] != b.rules[name]]:
        raise InputError(f"these were scored by different rules: {', '.join(sorted(differing))}. {SCORE_AGAIN}")
    if revised := [name for name in REVISED_SCORES if name in a.measures and a.formulas != b.formulas]:
        log.info("%s had other formulas in one of these, and cannot be compared. %s", ", ".join(revised), SCORE_AGAIN)
        a = replace(a, measures={name: a.measures[name] for name in a.measures if name not in revised})
    # With --eval-generate, only some samples were answered before training.
    a, b = _paired(a, b, folders, may_lack=not second)

    groups = [subject.group for subject in b.subjects]
    scores = {name: _compare(a.measures[name], b.measures[name], groups) for name in b.measures if name in a.measures}
    if not scores:
        raise InputError(f"{folders[0]} and {folders[1]} have no score in common")
    main_score, settings = next(iter(scores)), _different_settings(*folders)
    changes = _changes(a.measures[main_score], b.measures[main_score])
    basis = f"{len(groups)} samples of {len(set(groups))} documents, images or passages"
    table = [("score", "A", "B", "B - A", "95% interval", "B is"), *(_cells(name, own) for name, own in scores.items())]

    page = render(
        "diff.jinja",
        names=[*map(str, folders)],
        basis=basis,
        table=table,
        settings=settings,
        main_score=main_score,
        changes={
            verdict: (len(places), [_example(a, b, place) for place in places[:SHOWN]])
            for verdict, places in changes.items()
        },
    )
    ids = {verdict: [b.predictions[place]["id"] for place in places] for verdict, places in changes.items()}
    summary = {"a": folders[0], "b": folders[1], "samples": len(groups), "scores": scores, "settings": settings} | ids
    write_results(make_output_folder(save), {"diff.html": page, "diff.json": json_text(summary)})

    log.info("A is %s, and B is %s: %s\n%s", *folders, basis, format_table(table[0], table[1:]))
    for name, values in settings.items():
        log.info("%s is %s in A, and %s in B", name, *(json.dumps(value, ensure_ascii=False) for value in values))
    log.info("by %s, %d sample(s) got better and %d worse", main_score, len(ids["better"]), len(ids["worse"]))
    log.info("they are shown in %s", save / "diff.html")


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


def _example(a: Evaluation, b: Evaluation, place: int) -> Example:
    subject = b.subjects[place]
    lines: dict[str, Any] = {"question": subject.question} if subject.question else {}
    if (reference := b.predictions[place]["reference"]) is not None:
        lines["reference"] = as_text(reference)
    lines |= {name: as_text(own.predictions[place]["prediction"]) for name, own in (("A", a), ("B", b))}
    return Example(b.title(place), lines, subject.pictures() or a.subjects[place].pictures())
