"""A conversation as tokens, and which of its turns are in the thinking mode."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from tunebook.conversations import split_reasoning
from tunebook.vlm import Conversation

NO_THINK = "/nothink"


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    answers: list[range]  # the supervised positions: each answer with its stop token
    prompt_length: int
    dropped_reasoning: bool = False


def ends_thinking(question: list[dict[str, Any]]) -> bool:
    return "".join([part.get("text", "") for part in question]).rstrip().endswith(NO_THINK)


def has_reasoning(message: dict[str, Any]) -> bool:
    if message["role"] != "assistant":
        return False
    is_inline = "</think>" in message["content"] and split_reasoning(message["content"])[0]
    return bool(is_inline or message.get("reasoning_content", "").strip())


def row_thinks(conversation: Conversation, thinking: bool | None) -> bool:
    """By the row's own switch, else by `thinking`, else by its answers. A bare question gets the model's default."""
    if (chosen := thinking if conversation.thinking is None else conversation.thinking) is not None:
        return chosen
    return not conversation.has_answer or any(map(has_reasoning, conversation.messages))


def turn_modes(conversation: Conversation, thinking: bool | None) -> list[bool]:
    """For each message, whether thinking is on. A question that ends in /nothink turns it off until the next."""
    modes, thinks = [], (may_think := row_thinks(conversation, thinking))
    for message in conversation.messages:
        if message["role"] == "user" and may_think:
            thinks = not ends_thinking(message["content"])
        modes.append(thinks)
    return modes


def split_at_reasoning(conversation: Conversation, thinking: bool | None) -> list[Conversation]:
    """The template shows reasoning only after the last question, so each earlier one that has some ends a sample.

    Every answer is supervised in exactly one of them.
    """
    messages = conversation.messages
    if len(messages) < 4 or conversation.rejected:
        return [conversation]
    modes, found, done = turn_modes(conversation, thinking), [], set[int]()
    answers = {place for place, message in enumerate(messages) if message["role"] == "assistant"}
    supervised = answers - conversation.unsupervised
    for start, end in pairwise(place for place, message in enumerate(messages) if message["role"] == "user"):
        own = supervised.intersection(range(start, end))
        if any(modes[place] and has_reasoning(messages[place]) for place in own):
            found.append(replace(conversation, unsupervised=frozenset(answers - own)).up_to(max(own) + 1))
            done |= own
    rest = replace(conversation, unsupervised=conversation.unsupervised | done)
    return found + [rest] * bool(supervised - done)


def without_context_answers(tokens: Tokens, conversation: Conversation) -> Tokens:
    """The sample then ends with its last supervised answer, which is also the one that evaluation generates."""
    if not (conversation.unsupervised and conversation.has_answer):
        return tokens
    places = [place for place, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    answers = [
        each for place, each in zip(places, tokens.answers, strict=True) if place not in conversation.unsupervised
    ]
    return replace(tokens, ids=tokens.ids[: answers[-1].stop], answers=answers, prompt_length=answers[-1].start)


def without_stop_token(tokens: Tokens) -> Tokens:
    """An answer that was cut did not end there. To reject its stop token would teach the model not to stop."""
    *earlier, last = tokens.answers
    return replace(tokens, ids=tokens.ids[: last.stop - 1], answers=[*earlier, last[:-1]])
