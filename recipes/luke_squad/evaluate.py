"""Answers questions and scores the answers, and the `eval` and `predict` verbs."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy.special import logsumexp, softmax

from tunebook import USERS_TEXT, BadRow, InputError, RunError, first_few, log
from tunebook.data import Selection, as_text, open_evaluation, read_text
from tunebook.sources import Source, resolve_source
from tunebook.training import Evaluation, Example, Measure, Subject

from .config import Config
from .data import Windows
from .inputs.reader import Question, open_unlabelled, question_ids, question_reader
from .model.abstention import refuse_unused_threshold, with_abstention
from .model.answering import read_windows
from .model.loading import Loaded, load_model
from .model.pretrained import Pretrained, describe_pretrained
from .model.tiny import write_tiny
from .scores.decode import WindowResult, best_places, best_spans, null_odds
from .scores.squad import MLQA_ARTICLES, SINGLE, score_answer, unspaced_language
from .scores.threshold import threshold_scores

Row = dict[str, Any]
SCORES = ("exact_match", "f1")
PLACES_SHOWN_FOR = 5  # questions


def evaluate(loaded: Loaded, dataset: Windows, config: Config, *, scored: bool = True) -> Evaluation:
    """Every rank must call this."""
    return answer_questions(read_windows(loaded, dataset, config), dataset, config, scored=scored)


def answer_questions(
    results: Sequence[Sequence[WindowResult]], dataset: Windows, config: Config, *, scored: bool
) -> Evaluation:
    """`results` has those of each question's windows. No answer depends on a reference, or on another question."""
    may_abstain = config.squad_version == "2.0"
    rows: list[Row] = []
    n_best, odds = {}, {}
    for number, (name, windows) in enumerate(zip(dataset.ids, results, strict=True)):
        question, spans = dataset.records[number], best_spans(windows, config.n_best)
        if not spans:
            raise RunError(f"the model's scores for question {name} are not finite")
        n_best[name] = [
            {"text": question.context[span.start : span.end], **asdict(span), "probability": probability}
            for span, probability in zip(spans, softmax([span.score for span in spans]).tolist(), strict=True)
        ]
        odds[name] = null_odds(windows)
        abstains = may_abstain and odds[name] > config.no_answer_threshold
        found = {"text": "", "start": None, "end": None} if abstains else n_best[name][0]
        choices = [(entry["text"], entry["score"]) for entry in n_best[name]]
        choices += [("", odds[name] + spans[0].score)] * may_abstain
        chosen, total = choices[-1 if abstains else 0][1], logsumexp([score for _, score in choices])
        row = {"id": name, "prediction": found["text"], "reference": question.answers}
        row |= {"start": found["start"], "end": found["end"], "question": question.text}
        row["confidence"] = math.exp(chosen - total)
        if config.top_k:
            row["top"] = [
                {"text": question.context[span.start : span.end], "start": span.start, "end": span.end}
                | {"probability": math.exp(span.score - total)}
                for span in best_places(windows, config.top_k)
            ]
        if scored:
            row["label_doubt"] = chosen - _best_right(choices, question.answers, _language(question, config.language))
        rows.append(row)

    answers = {row["id"]: row["prediction"] for row in rows}
    files = {"predictions.json": answers, "nbest.json": n_best} | ({"null_odds.json": odds} if may_abstain else {})
    if not scored:
        return Evaluation({}, rows, files)
    scores, by_sample = _score(rows, dataset.records, config.language)
    if may_abstain:
        answering = [
            _score_row(row | {"prediction": n_best[row["id"]][0]["text"]}, version_2=True)["f1"] for row in rows
        ]
        abstaining = [_score_row(row | {"prediction": ""}, version_2=True)["f1"] for row in rows]
        passages = [subject.group for subject in by_sample["subjects"]]
        scores |= threshold_scores([*odds.values()], answering, abstaining, passages)
    wrong = sorted(
        (number for number, row in enumerate(rows) if row["f1"] < 100), key=lambda number: rows[number]["f1"]
    )
    worst = [_example(number, dataset.records[number], rows[number]) for number in wrong[: Example.SHOWN]]
    return Evaluation(scores, rows, files, worst, **by_sample)


def _language(question: Question, given: str | None) -> str | None:
    return given or unspaced_language(question.context)


def _best_right(choices: list[tuple[str, float]], answers: list[str] | None, language: str | None) -> float:
    """The score of the best choice that matches a gold answer. If none does, it is at most that of the last span."""
    right = [
        score for text, score in choices if score_answer(text, answers or [], version_2=True, language=language)[0]
    ]
    return max(right, default=min(score for text, score in choices if text))


def _score(
    rows: list[Row], records: Selection[Question], language: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """From a row for each question, to which it adds its own: the scores, and the measures, subjects and rules."""
    if language and language not in MLQA_ARTICLES | SINGLE:
        log.info("MLQA has no rule for --language %s: words end at spaces, and articles count", language)
    subjects, version_2 = [], not all(row["reference"] for row in rows)
    for number, row in enumerate(rows):
        question = records[number]
        subjects.append(Subject.of(question.answers, question=question.text, document=question.context))
        row |= {"language": own} if (own := _language(question, language)) else {}
        row |= _score_row(row, version_2=version_2)
    languages = {row.get("language") for row in rows}
    if not language and (found := sorted(filter(None, languages))):
        log.info("answers from passages in %s are compared by character", ", ".join(found))
    measures = {
        prefix + name: Measure(
            [row[name] * own for row, own in zip(rows, members, strict=True)], members if prefix else None
        )
        for prefix, members in _parts(rows).items()
        for name in SCORES
    }
    scores = _totals(rows) | records.sources.scores(dict(enumerate(rows)), _totals)
    rule = languages.pop() if len(languages) == 1 else None
    return scores, {"measures": measures, "subjects": subjects, "rules": {"language": rule}}


def _score_row(row: Row, *, version_2: bool) -> dict[str, float]:
    """In percent. A question without a prediction scores 0."""
    if row["prediction"] is None:
        return dict.fromkeys(SCORES, 0.0)
    pair = score_answer(row["prediction"], row["reference"], version_2=version_2, language=row.get("language"))
    return {name: 100 * value for name, value in zip(SCORES, pair, strict=True)}


def _parts(rows: list[Row]) -> dict[str, list[int]]:
    """By the prefix of their scores, 1 for each row that they have. A gain in one half can hide a loss in the other."""
    answerable = [int(bool(row["reference"])) for row in rows]
    halves = {} if all(answerable) else {"has_answer_": answerable, "no_answer_": [1 - each for each in answerable]}
    return {"": [1] * len(rows)} | {prefix: members for prefix, members in halves.items() if any(members)}


def _totals(rows: list[Row]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for prefix, members in _parts(rows).items():
        totals |= {prefix + name: fmean([row[name] for row in rows], members) for name in SCORES}
        totals[f"{prefix}samples"] = sum(members)
    return totals


def _example(place: int, question: Question, row: dict[str, Any]) -> Example:
    """The passage, with the gold answer marked as right and the rest of the predicted span as wrong."""
    answers, gold_start = question.answers or [], next(iter(question.answer_starts), None)
    gold = range(0) if gold_start is None else range(gold_start, gold_start + len(answers[0]))
    predicted = range(row["start"] or 0, row["end"] or 0)
    edges = sorted({0, gold.start, gold.stop, predicted.start, predicted.stop, len(question.context)})
    passage: list[tuple[str, str]] = [
        (question.context[start:end], "right" if start in gold else "wrong" if start in predicted else "")
        for start, end in pairwise(edges)
    ]
    said = {
        "reference": " | ".join(dict.fromkeys(answers)) or "(no answer)",
        "prediction": row["prediction"] or "(no answer)",
    }
    return Example(f"F1 {row['f1']:.0f}", {"question": question.text, "passage": passage, **said}, place=place)


def score_file(
    path: Path, records: Selection[Question], encoding: str | None, language: str | None = None
) -> Evaluation:
    is_ours = path.name == "predictions.json" and path.with_name("nbest.json").exists()  # and so in UTF-8
    try:
        text = read_text(path, encoding=None if is_ours else encoding)
        answers = {name: as_text(answer, name) for name, answer in json.loads(text).items()}
    except (ValueError, AttributeError, BadRow) as error:
        raise InputError(f"{path} should hold {{question id: answer}} ({error})") from None
    gold = {name: records[index].answers for index, name in enumerate(question_ids(records))}
    missing = [name for name in gold if name not in answers]
    if len(missing) == len(gold):
        raise InputError(f"{path} answers none of the questions in {records.path}: their ids differ")
    if missing:
        log.warning("%d question(s) have no prediction and score 0: %s", len(missing), first_few(missing))
    rows = [{"id": name, "prediction": answers.get(name), "reference": gold[name]} for name in gold]
    scores, by_sample = _score(rows, records, language)
    return Evaluation(scores | {"missing": len(missing)}, rows, **by_sample)


def run_eval(config: Config) -> None:
    if config.predictions and config.load:
        raise InputError("eval scores either --predictions or the model in --load, not both")
    if config.predictions:
        records = open_evaluation(config, question_reader(config, "texts"))
        evaluation = score_file(config.predictions, records, config.encoding, config.language)
        evaluation.write(config.output_folder())
        evaluation.announce(config.path("save"), shown=0)
    else:
        _answer(config, scored=True)


def run_predict(config: Config) -> None:
    _answer(config, scored=False)


def load_answering(config: Config, source: Source, pretrained: Pretrained) -> tuple[Loaded, Config]:
    """The model, and the config with which `eval`, `predict` and Python all run it."""
    refuse_unused_threshold(config, source)
    loaded = load_model(config, source, pretrained, training=False)
    return loaded, with_abstention(config, source, pretrained, loaded)


def _answer(config: Config, *, scored: bool) -> None:
    source = resolve_source(config, write_tiny)
    pretrained = describe_pretrained(config, source)
    fit = pretrained.fit(config)
    records = open_evaluation(config, question_reader(config, "texts", fit)) if scored else open_unlabelled(config, fit)
    folder = config.output_folder()
    loaded, config = load_answering(config, source, pretrained)
    dataset = Windows(records, pretrained, config, training=False)
    if scored:
        dataset.log_long_answers(config.max_answer_length)
    evaluation = evaluate(loaded, dataset, config, scored=scored)
    evaluation.write(folder, config)
    for row in evaluation.predictions[:PLACES_SHOWN_FOR]:
        for number, place in enumerate(row.get("top", ()), start=1):
            shown = f"{place['text']!r:.300} at {place['start']}, probability {place['probability']:.2g}"
            log.info("%s, place %d: %s", row["id"], number, shown, extra=USERS_TEXT)
    evaluation.announce(folder)
