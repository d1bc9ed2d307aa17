"""From turns as data sets write them to messages as chat templates take them."""

import json
from typing import Any

from tunebook.conversations.attachments import KINDS, attach, take_listed
from tunebook.conversations.content import (
    NO_AUDIO,
    PLACEHOLDER,
    is_data,
    joined,
    plain_parts,
    read_part,
    text_parts,
    typed_part,
    with_markers_placed,
)
from tunebook.conversations.marks import PARTLY, drop_other_marks, take_answer_marks
from tunebook.conversations.values import Message, as_list, from_json, take_filled
from tunebook.core.errors import BadRow
from tunebook.data.fields import Fields
from tunebook.data.rows import as_text

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "function_response", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("tool_call", "function_call"), "tool_call"),
}
SPEAKERS = ("user", "assistant", "human", "gpt", "system")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
SWITCH_WORDS = ("true", "false", "on", "off")


def role_of(given: Any) -> str | None:
    return ROLES.get(str(given).strip("<|> ").lower())


class Transcript:
    """Collects a row's messages. Their media parts still hold what `attachments` needs."""

    def __init__(self, row: Fields, place_unmarked: bool) -> None:
        self._row, self._place_unmarked = row, place_unmarked
        self.messages: list[Message] = []
        self.unsupervised: set[int] = set()
        self.listed: list[tuple[str, Any]] = []  # the files that turns list for the row's markers
        # By the place in `messages`: the ids of an answer's calls, and the id or the name that a result gives.
        self.call_ids: dict[int, list[Any]] = {}
        self.answered: dict[int, dict[str, Any]] = {}
        self.answer_start: int | None = None  # in `messages`, if the answer has a field of its own

    def keep_first(self, count: int) -> None:
        del self.messages[count:]
        self.unsupervised = {place for place in self.unsupervised if place < count}
        self.call_ids = {place: ids for place, ids in self.call_ids.items() if place < count}
        self.answered = {place: names for place, names in self.answered.items() if place < count}

    def add_text(self, role: str, text: str) -> None:
        self.messages.append({"role": role, "content": text_parts(text) if role == "user" else text})

    def add_turns(self, turns: Any, name: str) -> None:
        turns = from_json(turns, name) if isinstance(turns, str) else turns
        for turn in turns if isinstance(turns, list) else [None]:
            if not isinstance(turn, dict):
                raise BadRow(f"{name} must be a list of turns, each with a role and content")
            role, content = turn.get("role") or turn.get("from"), turn.get("content") or turn.get("value")
            # Nearly all turns are like this, and have no field to keep track of. It matters in a million rows.
            parts = plain_parts(content) if len(turn) == 2 and role in SPEAKERS else None
            if isinstance(parts, str):
                self.add_text(ROLES[str(role)], parts)
            elif parts and role == "user":
                self.messages.append({"role": role, "content": with_markers_placed(parts)})
            else:
                self.add_turn(self._row.inner(turn, name))

    def add_turn(self, turn: Fields) -> None:
        given = turn.take("role", "from")
        if given is None and (pairs := [name for name in turn if name in ROLES]):  # {"human": ..., "assistant": ...}
            for name in sorted(pairs, key=list(ROLES).index):
                self._add(ROLES[name], turn.pop(name), turn if ROLES[name] == "assistant" else turn.inner({}, name))
        elif role := role_of(given):
            self._add(role, turn.take("content", "value", "text", default=""), turn)
        else:
            raise BadRow(f"unknown role {given!r}; the roles are system, user, assistant and tool")

    def _add(self, role: str, content: Any, turn: Fields) -> None:
        if take_filled(turn, "audio", "audios"):
            raise BadRow(NO_AUDIO)
        if role in ("assistant", "tool_call"):
            self._add_answer(role, content, turn)
            return
        drop_other_marks(turn)
        if role == "tool":
            self.answered[len(self.messages)] = take_filled(turn, "tool_call_id", "call_id", "name")
            content = json.dumps(content, ensure_ascii=False) if is_data(content) else content
        parts = [read_part(part, turn) for part in as_list(content)]
        parts = with_markers_placed(parts) if role == "user" else parts

        listed = [(kind, value) for kind in KINDS for value in take_listed(turn, kind)] if turn else []
        is_marked = any(part["type"] != "text" or PLACEHOLDER.search(part["text"]) for part in parts)
        if self._place_unmarked and not is_marked:
            parts[:0] = [attach(turn, {"type": kind}, value) for kind, value in listed]
        else:
            self.listed += listed
        is_text = role == "system" or (role == "tool" and all(part["type"] == "text" for part in parts))
        self.messages.append({"role": role, "content": joined(parts, role) if is_text else parts})

    def _add_answer(self, role: str, content: Any, turn: Fields) -> None:
        is_on = take_answer_marks(turn)
        if role == "assistant" and isinstance(content, str) and not turn:
            self.unsupervised.update([len(self.messages)] if is_on is False else [])
            self.add_text(role, as_text(content, "a turn's content"))
            return
        if role == "tool_call":
            message = {"role": "assistant", "content": ""} | _reasoning(turn, [])
            calls = as_list(from_json(content, "a tool call"))
        else:
            message, calls, is_on = _answer(content, turn, is_on)
        for name, value in take_filled(turn, "tool_calls", "function_call").items():
            calls += as_list(from_json(value, name))

        last = len(self.messages) - 1
        if role == "tool_call" and last >= 0 and self.messages[last]["role"] == "assistant":
            if (last in self.unsupervised) != (is_on is False):
                raise BadRow(f"a tool call and the answer that it belongs to are marked differently. That {PARTLY}")
            if reasoning := message.get("reasoning_content"):
                earlier = self.messages[last].get("reasoning_content")
                self.messages[last]["reasoning_content"] = f"{earlier}\n{reasoning}" if earlier else reasoning
        else:
            self.messages.append(message)
            self.unsupervised.update([last + 1] if is_on is False else [])
        if calls:
            self.messages[-1].setdefault("tool_calls", []).extend(_tool_call(call, turn) for call in calls)
            self.call_ids.setdefault(len(self.messages) - 1, []).extend(c.get("id") or c.get("call_id") for c in calls)


def _answer(content: Any, turn: Fields, is_on: bool | None) -> tuple[Message, list[Any], bool | None]:
    """The message, its calls, and whether its loss is on, which its parts may say too."""
    texts, thoughts, calls, switches = [], [], [], set()
    for given in as_list(content) or as_list(turn.take("refusal")):
        if not isinstance(given, dict):
            texts.append(read_part(given, turn))
            switches.add(is_on is not False)
            continue
        part = turn.inner(given, "content")
        own = take_answer_marks(part)
        switches.add(is_on is not False if own is None else own)
        if part.get("type") in REASONING_FIELDS:
            thoughts.append(part.take_text(part.pop("type"), "text", "value", "content") or "")
        elif part.get("type") == "tool_call":
            del part["type"]
            calls += as_list(from_json(part.take("value", "tool_call"), "a tool call")) or [
                take_filled(part, "id", "name", "arguments", "function")
            ]
        else:
            texts.append(typed_part(part))
    if len(switches) > 1:
        raise BadRow(f"a mark in its content {PARTLY}")
    message = {"role": "assistant", "content": joined(texts, "assistant")} | _reasoning(turn, thoughts)
    return message, calls, switches.pop() if switches else is_on


def take_reasoning(fields: Fields) -> dict[str, Any]:
    """A field of such a name may also be a switch, which is left to be listed."""
    names = (name for name in REASONING_FIELDS if name in fields)
    return take_filled(fields, *(name for name in names if str(fields[name]).lower() not in SWITCH_WORDS))


def _reasoning(turn: Fields, thoughts: list[str]) -> Message:
    """Some servers repeat it under a second name."""
    given = [as_text(value, name) for name, value in take_reasoning(turn).items()]
    found = [*dict.fromkeys(filter(None, [*given, "\n".join(thoughts)]))]
    if len(found) > 1:
        raise BadRow("an answer has two different reasonings; --ignore-fields drops one")
    return {"reasoning_content": found[0]} if found else {}


def _tool_call(call: Any, turn: Fields) -> Message:
    if not isinstance(call, dict):
        raise BadRow("a tool call needs a name")
    function = turn.inner(call, "tool_calls")
    take_filled(function, "id", "call_id", "type", "index")
    if isinstance(function.get("function"), dict):
        function = function.inner(function.pop("function"), "function")
    if not isinstance(name := function.take("name"), str):
        raise BadRow("a tool call needs a name")
    arguments = from_json(function.take("arguments", "parameters", "args") or {}, "a tool call's arguments")
    if not isinstance(arguments, dict):
        raise BadRow("a tool call's arguments must be an object")
    if None in arguments.values():
        turn.notes.append("have a tool call with an argument that is null, which is kept as written")
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
