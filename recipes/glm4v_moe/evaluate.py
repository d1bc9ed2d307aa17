"""Scores a model by its loss and its generated answers, and the `eval` and `predict` verbs."""

from functools import partial
from typing import Any

from tunebook import Incomplete, first_few
from tunebook.conversations import last_question, split_reasoning, with_last_answer
from tunebook.data import Selection, open_evaluation
from tunebook.extraction import describe_fields, in_any_spelling
from tunebook.sources import resolve_source
from tunebook.training import Evaluation, Example, Measure, Subject, edit_share, gather_subjects
from tunebook.vlm import (
    Conversation,
    Generated,
    Loaded,
    Served,
    TextSample,
    generate,
    generate_and_score,
    grammar_for,
    loss_measure,
    with_losses,
    with_room_for_answers,
)

from .config import Config
from .data import Conversations, load_processor
from .inputs.boxes import answer_iou, without_box_tokens
from .inputs.reader import make_reader, open_questions
from .inputs.scoring import judge_of, reference_of
from .model.parts import load_model
from .model.tiny import tiny_writer


def evaluate(
    model: Loaded | Served,
    dataset: Conversations,
    config: Config,
    *,
    scored: bool = True,
    most_generated: int | None = None,
) -> Evaluation:
    """The loss covers every supervised answer; generation writes the last one. Every rank must call this."""
    chat, judge = dataset.chat, judge_of(dataset.records, config, dataset.chat)

    if isinstance(model, Served):
        replies, losses = model.all_replies(dataset, greedy=scored), dict[str, float]()
        rows = {index: describe_reply(dataset, config, index, reply) for index, [reply] in replies.items()}
    else:
        rows, losses = generate_and_score(
            model,
            dataset,
            config,
            partial(describe, dataset, config),
            stop_tokens=chat.stop_tokens,
            scored=scored and judge.has_references,
            most_generated=most_generated,
            generator=partial(generate, sampling=None if scored else config, grammar=grammar_for(dataset, config)),
        )
    indices, predictions = list(rows), list(rows.values())
    if not (scored and predictions):
        return Evaluation(losses, predictions)
    subjects, rules = (
        gather_subjects(indices, lambda n: _subject(dataset.records[n], rows[n])),
        config.values(["fold_case"]),
    )
    if not judge.has_references:
        return judge.added_to(Evaluation({}, predictions, subjects=subjects, rules=rules), indices)
    for row in predictions:
        if (iou := answer_iou(row["prediction"], row["reference"])) is not None:
            row["iou"] = 100 * iou
    score = partial(_score, fold_case=config.fold_case)
    scores = with_losses(score(predictions), losses) | dataset.sources.scores(rows, score)
    wrong = [place for place, row in enumerate(predictions) if not _is_match(row, config.fold_case)]
    wrong.sort(key=lambda place: -edit_share(predictions[place]["prediction"], predictions[place]["reference"]))
    evaluation = Evaluation(
        scores,
        predictions,
        worst=[
            _example(place, dataset.records[indices[place]], predictions[place]) for place in wrong[: Example.SHOWN]
        ],
        measures=_measures(predictions, config.fold_case)
        | (loss_measure(predictions) if most_generated is None else {}),
        rules=rules,
        subjects=subjects,
    )
    return judge.added_to(evaluation, indices)


def describe(dataset: Conversations, config: Config, sample: TextSample, output: Generated) -> dict[str, Any]:
    decode, reference = dataset.encoder.decode, sample.input_ids[sample.prompt_length : -1].tolist()
    texts = decode(output.tokens), decode(reference) if reference else None
    row = _row(dataset.records.id(sample.index), *texts, stopped=output.stopped)
    return row | describe_fields(
        row["prediction"], output.stopped, config, output.tokens, output.log_probabilities, decode
    )


def describe_reply(dataset: Conversations, config: Config, index: int, reply: Any) -> dict[str, Any]:
    row = _row(dataset.records.id(index), reply.text, reference_of(dataset.records[index]), stopped=reply.stopped)
    return row | {"reasoning": reply.reasoning.strip() or row["reasoning"], **reply.describe(row["prediction"], config)}


def _row(name: str, output: str, reference: str | None, *, stopped: bool) -> dict[str, Any]:
    reasoning, answer = split_reasoning(output)
    return {
        "id": name,
        "prediction": answer,
        "reference": None if reference is None else split_reasoning(reference)[1],
        "reasoning": reasoning,
        "reached_cap": not stopped,
    }


def _measures(rows: list[dict[str, Any]], fold_case: bool) -> dict[str, Measure]:
    boxes = {"iou": Measure.of_field(rows, "iou")} if any("iou" in row for row in rows) else {}
    return {"exact_match": Measure([100 * _is_match(row, fold_case) for row in rows]), **boxes}


def _score(rows: list[dict[str, Any]], *, fold_case: bool) -> dict[str, float]:
    return {
        **{name: measure.score() for name, measure in _measures(rows, fold_case).items()},
        "cap_rate": 100 * sum(row["reached_cap"] for row in rows) / len(rows),
        "samples": len(rows),
    }


def _is_match(row: dict[str, Any], fold_case: bool) -> bool:
    prediction, reference = without_box_tokens(row["prediction"]), without_box_tokens(row["reference"])
    return prediction.casefold() == reference.casefold() if fold_case else prediction == reference


def _subject(conversation: Conversation, row: dict[str, Any]) -> Subject:
    """The system prompt is left out, so that runs with different ones can be compared."""
    if conversation.has_answer:
        conversation = with_last_answer(conversation, in_any_spelling)
    turns = [message for message in conversation.messages if message["role"] != "system"]
    return Subject.of(
        [row["reference"] and in_any_spelling(row["reference"]), turns],
        [file for _, file in conversation.media],
        question=last_question(conversation),
    )


def _example(place: int, conversation: Conversation, row: dict[str, Any]) -> Example:
    lines = {"question": last_question(conversation), "reference": row["reference"], "prediction": row["prediction"]}
    return Example("", lines, [media for kind, media in conversation.media if kind == "image"], place)


def run_eval(config: Config) -> None:
    _answer(config, open_evaluation(config, make_reader(config)), scored=True)


def run_predict(config: Config) -> None:
    _answer(config, open_questions(config), scored=False)


def _answer(config: Config, records: Selection[Conversation], *, scored: bool) -> None:
    source = resolve_source(config, tiny_writer(config), weights=not config.server)
    dataset = Conversations(records, load_processor(config, source), config, training=False)
    config, folder = with_room_for_answers(config, dataset), config.output_folder()
    if scored:
        judge_of(records, config, dataset.chat).rehearse(training=False)
    model = Served(config) if config.server else load_model(config, source, training=False, data=(None, dataset))
    evaluation = evaluate(model, dataset, config, scored=scored)
    evaluation.write(folder, config)
    evaluation.announce(folder)
    cut = [row["id"] for row in evaluation.predictions if row["reached_cap"]]
    if cut and not scored and "max_new_tokens" in config.left_to_data:
        limit = f"--max-new-tokens {config.max_new_tokens}"
        raise Incomplete(f"{len(cut)} answer(s) were cut off at {limit}. Raise that for {first_few(cut)}")
