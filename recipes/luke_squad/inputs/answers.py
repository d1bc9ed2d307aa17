"""A row's answers, in the forms that data sets, labelling tools and tables give them."""

import ast
import json
import re
import string
from contextlib import suppress
from itertools import zip_longest
from typing import Any, Literal

from tunebook import BadRow
from tunebook.data import Fields, as_text

from .places import find_near, find_places

# What each use needs of a row's answers.
Need = Literal["offsets", "texts", "nothing"]
Answer = tuple[str, int | None]

ANSWER_COLUMNS = ("answers", "answer", "answer_text", "answers.text")
START_COLUMNS = ("answer_start", "answers.answer_start")
TRUTHS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
MOST_ANSWER_CHARACTERS = 50_000
# What people and programs write into a cell for "no answer". So are marks alone, such as a dash.
PLACEHOLDERS = re.compile(
    r"n/?a|n\.a|none|null|nil|nan|unknown|unanswerable|impossible|cannot ?answer|no[ _]?answer"
    r"|not (applicable|available|answerable|found|given|mentioned|specified|stated)|"
)
MARKS_AROUND = string.whitespace + "-\u2013\u2014_.?/\\#*<>[]()'\""
NO_ANSWER_ADVICE = "For a question that has no answer, leave the answer empty"


def take_answers(fields: Fields, context: str, need: Need) -> list[Answer] | None:
    """Empty if the question is unanswerable, and None if it is unlabelled."""
    is_impossible, given = _take_mark(fields), _take_given(fields, context)
    answers = [(text, start) for text, start in given or () if text.strip()]
    if answers and is_impossible:
        raise BadRow("it is marked is_impossible, yet has answers. An unanswerable question's answer is empty")
    if answers:
        if need != "nothing" and len(answers) == 1:
            _refuse_placeholder(*answers[0], context, need)
        placed = [_placed(text, start, context, need, fields.notes) for text, start in answers]
        if need == "offsets" and placed[0][1] is None:
            raise BadRow(f"the answer {placed[0][0]!r:.200} is not in its context, and training needs a span of it")
        return placed
    if need == "nothing":
        return [] if is_impossible or given == [] else None
    if given is None and not is_impossible:
        raise BadRow(f"it has no answers. An unanswerable question has an empty list, or is_impossible{hint(fields)}")
    if is_impossible is False:
        raise BadRow("it has no answers, yet is_impossible is false")
    if given:
        fields.notes.append("have an empty answer, and count as unanswerable")
    return []


def _refuse_placeholder(text: str, start: int | None, context: str, need: Need) -> None:
    """Without its own offset, `None` would be learned from "None of the parties", and `No` from "has no pets"."""
    if start is not None and context.startswith(text, start):
        return
    word = text.strip(MARKS_AROUND)
    is_verdict = need == "offsets" and word.lower() in ("yes", "no") and not re.search(rf"\b{word}\b", context)
    if is_verdict or PLACEHOLDERS.fullmatch(word.lower()):
        fault = "is no span of the passage" if is_verdict else 'looks like a way to say "no answer"'
        raise BadRow(
            f"the answer {text!r:.40} {fault}. {NO_ANSWER_ADVICE}. For words of the passage, give their answer_start"
        )


def hint(fields: Fields) -> str:
    """For a row that lacks a field."""
    others = [name for name in fields if name not in ("id", "title", "is_impossible", *ANSWER_COLUMNS, *START_COLUMNS)]
    return f". Its other fields are {', '.join(others)}; --columns THEIRS=OURS renames one" if others else ""


def require_at_most(characters: int, text: str, name: str) -> str:
    if len(text) > characters:
        raise BadRow(f"its {name} has {len(text):,} characters, more than the limit of {characters:,}")
    return text


def offset(value: Any) -> int | None:
    """Some tools write -1 for none."""
    text = "" if value is None else str(value).strip().removesuffix(".0")
    if text in ("", "-1"):
        return None
    if not text.isdecimal():
        raise BadRow(f"an offset must be a whole number of 0 or more, not {value!r:.40}")
    return int(text)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def from_cell(value: Any) -> Any:
    """A table's cell holds a list or an object as text: JSON, or what pandas and NumPy print."""
    if isinstance(value, str) and value.strip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            plain = re.sub(r"array\((\[.*?\])(,\s*dtype=[^)]+)?\)", r"\1", value.strip(), flags=re.DOTALL)
            return ast.literal_eval(plain)
    return value


def _take_mark(fields: Fields) -> bool | None:
    mark = (fields.take_text("is_impossible") or "").strip().lower()
    if mark and mark not in TRUTHS:
        raise BadRow(f"is_impossible must be true or false, not {mark!r:.40}")
    return TRUTHS.get(mark)


def _take_given(fields: Fields, context: str) -> list[Answer] | None:
    if (value := fields.take(*ANSWER_COLUMNS)) is None:
        return None
    if isinstance(value, str):
        require_at_most(MOST_ANSWER_CHARACTERS, value, "answer")
    if not (isinstance(value, str) and value in context):  # An answer may be "[1]".
        value = from_cell(value)
    items = listed(value)
    if not any(isinstance(item, dict) for item in items):
        return _pairs(value, from_cell(fields.take(*START_COLUMNS)))
    answers = []
    for item in items:
        entry = fields.inner(item if isinstance(item, dict) else {"text": item}, "answers")
        if "text" not in entry:
            raise BadRow(f"an answer has no text{hint(entry)}")
        answers += _pairs(entry.take("text"), entry.take("answer_start", "start"))
    return answers


def _pairs(text: Any, start: Any) -> list[Answer]:
    texts, starts = listed(text), [] if start in (None, "") else listed(start)
    if starts and len(starts) != len(texts):
        raise BadRow("answers needs a list `text`, and a list `answer_start` of the same length")
    texts = [require_at_most(MOST_ANSWER_CHARACTERS, as_text(text, "an answer"), "answer") for text in texts]
    return [(text, offset(start)) for text, start in zip_longest(texts, starts)]


def _placed(text: str, start: int | None, context: str, need: Need, notes: list[str]) -> Answer:
    if start is None:
        places = find_places(text, context)
        if need == "offsets" and places:
            how = "occurs more than once, and takes its first place" if places[1:] else "was found in the context"
            notes.append(f"have an answer without an offset, which {how}")
        return places[0] if places else (text, None)
    if context.startswith(text, start):
        return text, start
    if near := find_near(text, context, start):
        notes.append("have an answer that lies near its answer_start, and was moved there")
        return near
    if need == "nothing":
        return text, None
    problem = f"the answer {text!r:.200} is not at its answer_start {start}, where the context has "
    problem += f"{context[start : start + len(text)]!r:.200}"
    if places := find_places(text, context):
        problem += f". It is at {places[0][1]}; --ignore-fields answer_start takes each answer's first place"
    raise BadRow(problem)
