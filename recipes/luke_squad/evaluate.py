"""Answers questions and scores the answers, and the `eval` and `predict` verbs."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import torch

from tunebook import BadRow, InputError, RunError, first_few, log
from tunebook.data import Selection, as_text, evaluation_batches, open_evaluation, read_text
from tunebook.hardware import ranks
from tunebook.sources import Source, resolve_source
from tunebook.training import Evaluation, Example, Measure, Subject, evaluating

from .config import Config
from .data import Windows
from .inputs.reader import Question, open_unlabelled, question_ids, question_reader
from .model.loading import Loaded, load_model
from .model.pretrained import describe_pretrained
from .model.tiny import write_tiny
from .scores.decode import WindowResult, best_spans, decode_window
from .scores.squad import (
    MLQA_ARTICLES,
    SINGLE,
    Gold,
    best_threshold,
    has_unanswerable,
    score_answer,
    score_predictions,
    unspaced_language,
)


def evaluate(loaded: Loaded, dataset: Windows, config: Config, *, scored: bool = True) -> Evaluation:
    """Every rank must call this."""
    results, span_logits = {}, loaded.span_logits()
    with evaluating(loaded.model, loaded.dtype) as device:
        for micro_batch in evaluation_batches(dataset, config):
            logits = span_logits(dataset.collate(micro_batch.samples, device)[0]).cpu()
            for row, window in enumerate(micro_batch.samples):
                context = dataset.records[window.question].context
                results[window.index] = decode_window(
                    window, context, logits[:, row], config.max_answer_length, config.n_best
                )
    return answer_questions(list(ranks.gather_by_index(results).values()), dataset, config, scored=scored)


def answer_questions(results: Sequence[WindowResult], dataset: Windows, config: Config, *, scored: bool) -> Evaluation:
    may_abstain = config.squad_version == "2.0" or (config.squad_version == "auto" and dataset.has_unanswerable)
    rows: list[dict[str, Any]] = []
    n_best, null_odds, language = {}, {}, config.language
    for number, group in groupby(results, key=lambda result: result.question):
        windows, question, name = list(group), dataset.records[number], dataset.ids[number]
        spans = best_spans(windows, config.n_best)
        if not spans:
            raise RunError(f"the model's scores for question {name} are not finite")
        probabilities = torch.tensor([span.score for span in spans]).softmax(dim=0).tolist()
        n_best[name] = [
            {"text": question.context[span.start : span.end], **asdict(span), "probability": probability}
            for span, probability in zip(spans, probabilities, strict=True)
        ]
        # One window that is sure of an answer is enough, so the lowest null score counts.
        null_odds[name] = min(window.null_score for window in windows) - spans[0].score
        abstains = may_abstain and null_odds[name] > config.no_answer_threshold
        found = {"text": "", "start": None, "end": None} if abstains else n_best[name][0]
        choices = [(entry["text"], entry["score"]) for entry in n_best[name]]
        choices += [("", null_odds[name] + spans[0].score)] * may_abstain
        chosen = len(spans) if abstains else 0
        confidence = torch.tensor([score for _, score in choices]).softmax(dim=0)[chosen].item()
        rows.append(
            {"id": name, "prediction": found["text"], "reference": question.answers}
            | {"start": found["start"], "end": found["end"], "question": question.text, "confidence": confidence}
            | ({"label_doubt": choices[chosen][1] - _best_right(choices, question.answers, language)} if scored else {})
        )

    answers = {row["id"]: row["prediction"] for row in rows}
    files = {"predictions.json": answers, "nbest.json": n_best} | ({"null_odds.json": null_odds} if may_abstain else {})
    if not scored:
        return Evaluation({}, rows, files)
    gold = {row["id"]: row["reference"] for row in rows}
    # Every question has a window, so a row's position is its question's number.
    scores, version_2 = _scores(rows, dataset.records, language), has_unanswerable(gold)
    for row in rows:
        row["f1"] = 100 * score_answer(row["prediction"], row["reference"], version_2=version_2, language=language)[1]
    if may_abstain:
        scores |= best_threshold(gold, {name: spans[0]["text"] for name, spans in n_best.items()}, null_odds, language)
    wrong = sorted(
        (number for number, row in enumerate(rows) if row["f1"] < 100), key=lambda number: rows[number]["f1"]
    )
    worst = [_example(number, dataset.records[number], rows[number]) for number in wrong[: Example.SHOWN]]
    return Evaluation(scores, rows, files, worst, **_by_sample(rows, dataset.records, language))


def _best_right(choices: list[tuple[str, float]], answers: list[str] | None, language: str | None) -> float:
    """The score of the best choice that matches a gold answer. If none does, it is at most that of the last span."""
    right = [
        score for text, score in choices if score_answer(text, answers or [], version_2=True, language=language)[0]
    ]
    return max(right, default=min(score for text, score in choices if text))


def _by_sample(rows: list[dict[str, Any]], records: Selection[Question], language: str | None) -> dict[str, Any]:
    """An evaluation's measures, subjects and rules, from a row for each question."""
    version_2 = not all(row["reference"] for row in rows)
    pairs = [
        (0.0, 0.0)
        if row["prediction"] is None
        else score_answer(row["prediction"], row["reference"], version_2=version_2, language=language)
        for row in rows
    ]
    questions = (records[number] for number in range(len(rows)))
    return {
        "measures": {name: Measure([100 * pair[n] for pair in pairs]) for n, name in enumerate(("exact_match", "f1"))},
        "subjects": [Subject.of(each.answers, question=each.text, document=each.context) for each in questions],
        "rules": {"language": language} if language else {},
    }


def _example(place: int, question: Question, row: dict[str, Any]) -> Example:
    """The passage, with the gold answer marked as right and the rest of the predicted span as wrong."""
    answers, gold_start = question.answers or [], question.answer_start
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


def _warn_of_language(gold: Gold, language: str | None) -> None:
    if language is None and (found := unspaced_language(gold)):
        log.warning("F1 compares words between spaces, and most of these answers have none. Add --language %s", found)
    elif language and language not in MLQA_ARTICLES | SINGLE:
        log.warning("MLQA has no rule for --language %s: words end at spaces, and articles count", language)


def _scores(rows: list[dict[str, Any]], records: Selection[Question], language: str | None) -> dict[str, Any]:
    """Of a row for each question: the total, and each source's own."""
    _warn_of_language({row["id"]: row["reference"] for row in rows}, language)

    def score(rows: list[dict[str, Any]]) -> dict[str, float]:
        answers = {row["id"]: row["prediction"] for row in rows if row["prediction"] is not None}
        return score_predictions({row["id"]: row["reference"] for row in rows}, answers, language)

    return score(rows) | records.sources.scores(dict(enumerate(rows)), score)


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
    scores = _scores(rows, records, language) | {"missing": len(missing)}
    return Evaluation(scores, rows, **_by_sample(rows, records, language))


def run_eval(config: Config) -> None:
    if config.predictions and config.load:
        raise InputError("eval scores either --predictions or the model in --load, not both")
    records = open_evaluation(config, question_reader(config, "texts"))
    if config.predictions:
        evaluation = score_file(config.predictions, records, config.encoding, config.language)
        evaluation.write(config.output_folder())
        evaluation.announce(config.path("save"), shown=0)
    else:
        _answer(config, records, scored=True)


def run_predict(config: Config) -> None:
    _answer(config, open_unlabelled(config), scored=False)


def warn_of_missing_candidates(config: Config, source: Source) -> None:
    trained_with = source.trained_with("mention_candidates")
    if trained_with and config.entities and not config.mention_candidates:
        log.warning(
            "this model was trained with --mention-candidates %s; without them, titles are matched", trained_with
        )


def _answer(config: Config, records: Selection[Question], *, scored: bool) -> None:
    source = resolve_source(config, write_tiny)
    warn_of_missing_candidates(config, source)
    pretrained = describe_pretrained(config, source)
    dataset = Windows(records, pretrained, config, training=False)
    folder = config.output_folder()
    evaluation = evaluate(load_model(config, source, pretrained, training=False), dataset, config, scored=scored)
    evaluation.write(folder, config)
    evaluation.announce(folder)
