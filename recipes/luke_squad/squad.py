"""Reads questions: SQuAD's official JSON, and Hugging Face's flat rows."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from tunebook.core import BadRow, InputError
from tunebook.core.data import Records, Row, Rows, as_text, lower_keys, open_rows, text_field

# What each use needs of a row's answers.
Need = Literal["offsets", "texts", "nothing"]


@dataclass(frozen=True)
class Mention:
    start: int  # characters
    end: int
    title: str


@dataclass(frozen=True)
class Question:
    text: str
    context: str
    title: str
    answers: list[str] | None  # empty if it is unanswerable, None if it is unlabelled
    answer_start: int | None  # of the first answer
    # Given in the data, or None.
    question_entities: list[Mention] | None
    context_entities: list[Mention] | None


def open_questions(path: Path, need: Need, on_bad_row: str) -> Records[Question]:
    rows = open_rows(path)
    if len(rows) and _is_nested(rows):
        rows = Rows.from_values(path, enumerate(_flatten(rows), start=1), rows.fingerprint, "question")
    return parse_questions(rows, need, on_bad_row)


def parse_questions(rows: Rows, need: Need, on_bad_row: str) -> Records[Question]:
    records = Records(rows, partial(_parse, need=need), on_bad_row)
    seen = set()
    for name in map(records.id, range(len(records))):
        if name in seen:
            raise InputError(f"{rows.path}: two questions have the id {name}, and predictions are keyed by id")
        seen.add(name)
    return records


def _is_nested(rows: Rows) -> bool:
    try:
        return bool(rows[0].keys() & {"data", "paragraphs"})
    except BadRow:
        return False


def _flatten(rows: Rows) -> Iterator[Row]:
    def children(parent: Row, key: str, where: str) -> list[Row]:
        items = parent.get(key)
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise InputError(f"{rows.path}: {where} has no list of {key}")
        return [*map(lower_keys, items)]

    for row in (rows[index] for index in range(len(rows))):
        for number, article in enumerate(children(row, "data", "it") if "data" in row else [row], start=1):
            if "question" in article:  # flat rows under "data", as transformers' examples take them
                yield article
                continue
            for paragraph in children(article, "paragraphs", f"article {number}"):
                shared = {
                    "title": article.get("title"),
                    "context": paragraph.get("context"),
                    "context_entities": paragraph.get("context_entities"),
                }
                yield from (
                    shared | question for question in children(paragraph, "qas", f"a paragraph of article {number}")
                )


def _parse(row: Row, need: Need) -> Question:
    try:
        return _question(row, need)
    except BadRow as error:
        raise BadRow(f"{error} (id {row['id']})" if "id" in row else str(error)) from None


def _question(row: Row, need: Need) -> Question:
    text, context = text_field(row, "question"), text_field(row, "context")
    if not (text and text.strip() and context and context.strip()):
        raise BadRow(f"it has no {'context' if text and text.strip() else 'question'}")

    given = _answers(row)
    if given is None and need != "nothing":
        raise BadRow("it has no answers. An unanswerable question has an empty list, or is_impossible")
    if given and row.get("is_impossible") is True:
        raise BadRow("it is marked is_impossible, yet has answers")
    if given == [] and row.get("is_impossible") is False and need != "nothing":
        raise BadRow("it has no answers, yet is_impossible is false")
    for answer, start in given or ():
        if start is not None and context[start : start + len(answer)] != answer:
            found = context[start : start + len(answer)]
            raise BadRow(f"the answer {answer!r} is not at its answer_start {start}, where the context has {found!r}")
    if given and need == "offsets" and (given[0][1] is None or not given[0][0].strip()):
        raise BadRow("training needs each answer's text and answer_start")
    return Question(
        text,
        context,
        title=text_field(row, "title") or "",
        answers=None if given is None else [answer for answer, _ in given],
        answer_start=given[0][1] if given else None,
        question_entities=_mentions(row, "question_entities", text),
        context_entities=_mentions(row, "context_entities", context),
    )


def _answers(row: Row) -> list[tuple[str, int | None]] | None:
    answers = row.get("answers", [] if row.get("is_impossible") is True else None)
    if isinstance(answers, dict):
        answers = lower_keys(answers)
        texts, starts = (_listed(answers.get(key, [])) for key in ("text", "answer_start"))
        if "text" not in answers or (starts and len(starts) != len(texts)):
            raise BadRow("answers needs a list `text`, and a list `answer_start` of the same length")
        answers = [{"text": text, "answer_start": start} for text, start in zip_longest(texts, starts)]
    if answers is None:
        return None
    entries = [lower_keys(item) if isinstance(item, dict) else {"text": item} for item in _listed(answers)]
    return [(as_text(entry.get("text"), "an answer"), _offset(entry.get("answer_start"))) for entry in entries]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _offset(value: Any) -> int | None:
    if value is None:
        return None
    if not str(value).strip().removesuffix(".0").isdecimal():
        raise BadRow(f"an offset must be a whole number of 0 or more, not {json.dumps(value)}")
    return int(float(value))


def _mentions(row: Row, key: str, text: str) -> list[Mention] | None:
    if key not in row:
        return None
    mentions = []
    for entry in _listed(row[key]):
        fields = lower_keys(entry) if isinstance(entry, dict) else {}
        start, end, title = _offset(fields.get("start")), _offset(fields.get("end")), text_field(fields, "title")
        if start is None or end is None or not title or end > len(text) or not text[start:end].strip():
            raise BadRow(f"each of {key} needs a title, and a start and an end inside its text; not {entry}")
        mentions.append(Mention(start, end, title))
    return mentions
