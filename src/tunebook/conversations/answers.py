"""What the answers of a conversation must look like, and their reasoning between <think> and </think>."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tunebook.conversations.reading import Conversation
from tunebook.core.errors import BadRow

THINK_TAG = re.compile("</?think>")
LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def split_reasoning(text: str) -> tuple[str, str]:
    reasoning, _, answer = text.rpartition("</think>")
    return reasoning.strip().removeprefix("<think>").strip(), answer.strip()


def is_still_thinking(text: str) -> bool:
    """Of an output that was cut off. It has no answer yet."""
    return text.lstrip().startswith("<think>") and "</think>" not in text


def last_answer(conversation: Conversation) -> int:
    """The place of the answer that is generated: the last supervised one."""
    roles = enumerate(message["role"] for message in conversation.messages)
    return max(place for place, role in roles if role == "assistant" and place not in conversation.unsupervised)


def with_last_answer(conversation: Conversation, rewrite: Callable[[str], str]) -> Conversation:
    """Any reasoning stays."""
    messages = [*conversation.messages]
    reasoning, mark, answer = messages[place := last_answer(conversation)]["content"].rpartition("</think>")
    messages[place] = messages[place] | {
        "content": reasoning + mark + answer.replace(answer.strip(), rewrite(answer.strip()), 1)
    }
    return replace(conversation, messages=messages)


def check_turns(conversation: Conversation, *, needs_answer: bool) -> None:
    roles = [message["role"] for message in conversation.messages]
    if needs_answer and not conversation.has_answer:
        raise BadRow("its last turn has no answer" if "assistant" in roles else "it has no answer")
    for message, following in zip(conversation.messages, [*roles[1:], "user"], strict=True):
        if message["role"] != "assistant":
            continue
        answer = message["content"]
        if "<" in answer or "reasoning_content" in message:
            answer = _check_markup(message, has_boxes=bool(conversation.boxes))
        if not answer.strip() and not message.get("tool_calls"):
            raise BadRow("it has no answer in one of its assistant turns")
        if following not in ("user", "tool"):
            raise BadRow(f"an answer is followed by a turn of the {following}, so the model could not stop there")


def _check_markup(message: dict[str, Any], *, has_boxes: bool) -> str:
    """Returns the answer without its reasoning."""
    answer, reasoning = message["content"], message.get("reasoning_content", "")
    if thought := LEADING_THOUGHT.match(answer):
        if reasoning:
            raise BadRow(
                "an answer has reasoning both in a field and in a <think> block; --ignore-fields drops a field"
            )
        answer, reasoning = answer[thought.end() :], thought[1]
    if stray := THINK_TAG.search(answer) or THINK_TAG.search(reasoning):
        raise BadRow(
            f"an answer has a stray {stray[0]}. It may have one <think> block, at its start and closed by </think>; "
            "the template would take other text for a thought, or drop it"
        )
    for tag in ("ref-object", "bbox")[: 1 if has_boxes else 2]:
        if f"<{tag}>" in answer and f"</{tag}>" not in answer:
            raise BadRow(f"an answer has a <{tag}> marker, but the row has no objects to put there")
    return str(answer)


def last_question(conversation: Conversation) -> str:
    """The one whose answer is generated."""
    end = last_answer(conversation) if conversation.has_answer else None
    asked = [each["content"] for each in conversation.messages[:end] if each["role"] == "user"]
    return "".join(part.get("text", f"<{part['type']}>") for parts in asked[-1:] for part in parts)
