"""What a conversation must look like, and what it becomes."""

from dataclasses import dataclass

from tunebook.core import BadRow
from tunebook.core.vlm import Conversation


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    answers: list[range]  # the supervised positions: each answer with its stop token
    prompt_length: int
    dropped_reasoning: bool = False


def split_reasoning(text: str) -> tuple[str, str]:
    reasoning, _, answer = text.rpartition("</think>")
    return reasoning.strip().removeprefix("<think>").strip(), answer.strip()


def check_turns(conversation: Conversation, *, needs_answer: bool) -> None:
    roles = [message["role"] for message in conversation.messages]
    if needs_answer and not conversation.has_answer:
        raise BadRow("its last turn has no answer" if "assistant" in roles else "it has no answer")
    for message, following in zip(conversation.messages, [*roles[1:], "user"], strict=True):
        if message["role"] != "assistant":
            continue
        if not split_reasoning(message["content"])[1] and not message.get("tool_calls"):
            raise BadRow("it has no answer in one of its assistant turns")
        if following not in ("user", "tool"):
            raise BadRow(f"an answer is followed by a turn of the {following}, so the model could not stop there")
        reasoning = split_reasoning(message["content"])[0]
        if "<think>" in reasoning or "</think>" in reasoning:
            raise BadRow("an answer may have one <think> block, at its start; the template would drop the rest")
