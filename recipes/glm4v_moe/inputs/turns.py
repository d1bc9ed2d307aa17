"""A conversation as tokens, and GLM's switch for thinking."""

from dataclasses import dataclass
from typing import Any

NO_THINK = "/nothink"


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    answers: list[range]  # the supervised positions: each answer with its stop token
    prompt_length: int
    dropped_reasoning: bool = False


def ends_thinking(question: list[dict[str, Any]]) -> bool:
    return "".join(part.get("text", "") for part in question).rstrip().endswith(NO_THINK)
