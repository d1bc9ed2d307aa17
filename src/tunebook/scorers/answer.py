"""What a scorer is given."""

from collections.abc import Sequence
from typing import Self


class Answer(str):
    """An output or a reference as evaluation compares it: without reasoning or the model's own markup."""

    raw: str  # with that markup
    boxes: Sequence[Sequence[float]]  # left, top, right, bottom
    stopped: bool  # false if it reached the length cap

    def __new__(cls, text: str, raw: str = "", boxes: Sequence[Sequence[float]] = (), stopped: bool = True) -> Self:
        answer = super().__new__(cls, text)
        answer.raw, answer.boxes, answer.stopped = raw or text, boxes, stopped
        return answer
