"""Reads questions: SQuAD's official JSON, flat rows and tables."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tunebook import BadRow, InputError, digest, first_few, log
from tunebook.data import Fields, Reader, Rows, Selection, lower_keys, open_inputs, open_rows, read_text

from ..config import Config
from .answers import ANSWER_COLUMNS, Need, from_cell, hint, listed, offset, require_at_most, take_answers
from .nested import flattened
from .windows import Fit

COLUMNS = ("question", "context", *ANSWER_COLUMNS)
DOCUMENT_SUFFIXES = (".pdf", ".doc", ".docx", ".odt", ".rtf")
FILE_NAME = re.compile(r"\S+\.(txt|text|md|html?|json|pdf|docx?|odt|rtf)", re.IGNORECASE)  # surely no passage
MOST_QUESTION_CHARACTERS, MOST_CONTEXT_CHARACTERS = 50_000, 1_000_000
LONG_GAP = re.compile(r"\s{64,}")  # Each space is a token, and a question in SQuAD begins with thousands.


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
    answer_starts: list[int | None]  # None for an answer that is not in the context
    # Given in the data, or None.
    question_entities: list[Mention] | None
    context_entities: list[Mention] | None

    @property
    def answer_spans(self) -> list[tuple[int, int]]:
        """In characters, without the white space around them."""
        return [
            (start + len(answer) - len(answer.lstrip()), start + len(answer.rstrip()))
            for answer, start in zip(self.answers or [], self.answer_starts, strict=True)
            if start is not None
        ]


def question_reader(config: Config, need: Need, fit: Fit | None = None) -> Reader[Question]:
    renamed = lower_keys(dict(entry.split("=") for entry in config.columns))

    def parse(fields: Fields) -> Question:
        try:
            question = _question(fields, need)
            if fit:
                fit.check(question.text, question.context, question.answer_spans if need == "offsets" else [])
        except BadRow as error:
            raise BadRow(f"{error} (id {fields['id']})" if "id" in fields else str(error)) from None
        return question

    return Reader(
        parse=parse,
        open=lambda path: flattened(open_rows(path, [*COLUMNS, *renamed], encoding=config.encoding), renamed),
        shares=lambda question: [question.context],
        asks=lambda question: [[question.text, question.context]],
        purpose=digest(need, fit.key) if fit else need,
    )


def open_unlabelled(config: Config, fit: Fit) -> Selection[Question]:
    """The input of `predict`."""
    reader = question_reader(config, "nothing", fit)
    if config.data_path and not (config.question or config.context):
        return open_inputs(config, reader)
    if config.question and config.context and not config.data_path:
        row = {"question": config.question, "context": _passage(config.context, config.encoding)}
        return open_inputs(config, reader, Rows.from_values(Path("--question"), [(1, row)], digest(row)))
    raise InputError("predict takes either --data-path, or --question and --context")


def _passage(context: str, encoding: str | None) -> str:
    with suppress(OSError, ValueError):  # A passage is too long for a file's name.
        if FILE_NAME.fullmatch(context) or Path(context).is_file() or Path(context).is_fifo():
            log.info("the passage is read from %s", context)
            return read_passage(Path(context), encoding)
    return context


def read_passage(path: Path, encoding: str | None) -> str:
    if path.suffix.lower() in DOCUMENT_SUFFIXES:
        raise InputError(f"{path} is not a text file. Save its text as .txt")
    return read_text(path, encoding=encoding)


def question_ids(records: Selection[Question]) -> list[str]:
    """Predictions are keyed by id, so the second question with the id 4 is 4#2."""
    given, seen = [*map(records.id, range(len(records)))], Counter[str]()
    taken, names = set(given), []
    for own in given:
        seen[own] += 1
        while seen[own] > 1 and f"{own}#{seen[own]}" in taken:
            seen[own] += 1
        names.append(own if seen[own] == 1 else f"{own}#{seen[own]}")
    if changed := [name for name in names if name not in taken]:
        log.warning("%d question(s) repeat an id, and are called %s", len(changed), first_few(changed))
    return names


def _question(fields: Fields, need: Need) -> Question:
    text, context = fields.take_text("question"), fields.take_text("context")
    if not (text and text.strip() and context and context.strip()):
        raise BadRow(f"it has no {'context' if text and text.strip() else 'question'}{hint(fields)}")
    require_at_most(MOST_QUESTION_CHARACTERS, text, "question")
    require_at_most(MOST_CONTEXT_CHARACTERS, context, "context")
    title = fields.take_text("title") or ""
    answers, question_entities = take_answers(fields, context, need), _take_mentions(fields, "question_entities", text)
    return Question(
        text if question_entities else LONG_GAP.sub(" ", text),
        context,
        title,
        answers=None if answers is None else [answer for answer, _ in answers],
        answer_starts=[start for _, start in answers or []],
        question_entities=question_entities,
        context_entities=_take_mentions(fields, "context_entities", context),
    )


def _take_mentions(fields: Fields, key: str, text: str) -> list[Mention] | None:
    if (given := fields.take(key)) in (None, ""):
        return None
    mentions = []
    for item in listed(from_cell(given)):
        entry = fields.inner(item if isinstance(item, dict) else {}, key)
        start, end, title = offset(entry.take("start")), offset(entry.take("end")), entry.take_text("title")
        if start is None or end is None or not title or end > len(text) or not text[start:end].strip():
            raise BadRow(f"each of {key} needs a title, and a start and an end inside its text; not {item}")
        mentions.append(Mention(start, end, title))
    return mentions
