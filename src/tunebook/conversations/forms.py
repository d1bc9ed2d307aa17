"""Where a row keeps its turns: in a list, as a prompt and a completion, or as a question and an answer."""

from typing import Any

from tunebook.conversations.rejected import Rejected
from tunebook.conversations.turns import Transcript, role_of, take_reasoning
from tunebook.conversations.values import as_list, from_json, is_blank, take_filled
from tunebook.core.errors import BadRow
from tunebook.data.fields import Fields
from tunebook.data.rows import Row, as_target, as_text

TURN_LISTS = ("messages", "conversations", "conversation")
QUESTIONS = ("query", "instruction", "prompt", "question", "input")
CHOSEN = ("chosen", "chosen_messages", "preferred_output", "preferred_completion")
ANSWERS = (*CHOSEN, "response", "output", "completion", "answer")
# Names by which the header of a table of conversations is known.
CONVERSATION_COLUMNS = (*TURN_LISTS, *QUESTIONS, *ANSWERS, "system", "images", "image", "videos", "video")


def is_conversation(row: Row) -> bool:
    """A `prompt` that is text counts only beside a `completion`, since rows of other kinds have one too."""
    if any(key in row for key in (*TURN_LISTS, "query", "instruction")):
        return True
    return "prompt" in row and (isinstance(row["prompt"], list) or "completion" in row or "chosen" in row)


def take_turns(row: Fields, transcript: Transcript, *, labelled: bool) -> None:
    if isinstance(row.get("input"), dict) and "messages" in row["input"]:  # OpenAI's preference pairs
        request = row.inner(row.pop("input"), "input")
        row.update(take_filled(request, "messages", "tools"))
    if system := row.take_text("system", "system_prompt"):
        transcript.add_text("system", system)

    turn_list, answer = _first(row, TURN_LISTS), _first(row, ANSWERS)
    if answer and _opens_a_conversation(row[answer]):
        transcript.add_turns(row.pop(answer), answer)
    elif turn_list:
        transcript.add_turns(row.pop(turn_list), turn_list)
        # Beside a list of turns, `answer` is usually a short form for scoring.
        if answer not in ("", "answer") and transcript.messages and transcript.messages[-1]["role"] != "assistant":
            _take_answer(row, transcript, answer, labelled, {})
    elif not (question := _first(row, QUESTIONS)):
        raise BadRow(
            f"it has no messages, conversations or query; its fields are {', '.join(row) or 'none'}. "
            "--columns THEIRS=OURS renames one"
        )
    elif isinstance(row[question], list):
        transcript.add_turns(row.pop(question), question)
        if answer:  # As in TRL, only the completion is learned.
            roles = [message["role"] for message in transcript.messages]
            transcript.unsupervised.update(index for index, role in enumerate(roles) if role == "assistant")
            _take_answer(row, transcript, answer, labelled, {})
    else:
        _take_history(row, transcript)
        texts = as_text(row.pop(question), question), row.take_text("input")
        transcript.add_text("user", "\n".join(filter(None, texts)))
        if answer:
            _take_answer(row, transcript, answer, labelled, take_reasoning(row) if len(row) > 1 else {})


def take_rejected_turns(row: Fields, transcript: Transcript, rejected: Rejected) -> None:
    """An answer alone replaces the row's answer field or, as in ms-swift, all that follows the last question."""
    if _opens_a_conversation(rejected.value):
        row[ANSWERS[0]] = rejected.value
        take_turns(row, transcript, labelled=True)
        return
    take_turns(row, transcript, labelled=True)
    questions = [place for place, message in enumerate(transcript.messages) if message["role"] == "user"]
    transcript.keep_first(transcript.answer_start or max(questions, default=-1) + 1)
    row[rejected.name] = rejected.value
    _take_answer(row, transcript, rejected.name, True, {})


def _first(row: Fields, names: tuple[str, ...]) -> str:
    """An empty one counts only if there is no other, since a table has every column in every row."""
    found = ""
    for name in () if row.keys().isdisjoint(names) else names:
        if name in row:
            if row[name] != "":
                return name
            found = found or name
    return found


def _opens_a_conversation(value: Any) -> bool:
    """Many preference pairs repeat the question in each of their two answers."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and role_of(first.get("role") or first.get("from")) in ("system", "user")


def _take_history(row: Fields, transcript: Transcript) -> None:
    for pair in as_list(from_json(row.pop("history") or None, "history")) if "history" in row else ():
        if isinstance(pair, dict):
            transcript.add_turns([pair], "history")
        elif isinstance(pair, list) and len(pair) == 2:
            turns = [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
            transcript.add_turns(turns, "history")
        else:
            raise BadRow("history must be a list of [question, answer] pairs")


def _is_turn(value: Row) -> bool:
    """A JSON target may have a field named `from` or `role` too."""
    return role_of(value.get("role") or value.get("from")) is not None or bool(
        value.keys() & {"role", "from"} and value.keys() & {"content", "value"}
    )


def _take_answer(row: Fields, transcript: Transcript, name: str, labelled: bool, reasoning: Row) -> None:
    given, transcript.answer_start = row.pop(name), len(transcript.messages)
    if not labelled and is_blank(given):
        return
    values = given if isinstance(given, list) else [given]
    if all(isinstance(value, dict) and _is_turn(value) for value in values):
        transcript.add_turns(values, name)
    elif len(values) > 1:
        raise BadRow(f"its {name} lists {len(values)} answers, and only one can be learned")
    else:
        transcript.add_turns([{"role": "assistant", "content": as_target(values[0], name), **reasoning}], name)
