"""Boxes as GLM writes them, and how well two answers' boxes agree."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tunebook.scorers import boxes_in
from tunebook.training import mean_iou
from tunebook.vlm import Conversation

BEGIN, END = "<|begin_of_box|>", "<|end_of_box|>"
SCALE = 1000
# Markers that stand together become one list. A row may have put the tokens around them itself.
MARKERS = re.compile(rf"{re.escape(BEGIN)}(?:<bbox>)+{re.escape(END)}|(?:<bbox>)+")
# A list that a loop keeps from closing runs to the end, so that its boxes count too.
BETWEEN_TOKENS = re.compile(rf"{re.escape(BEGIN)}(.*?)(?:{re.escape(END)}|\Z)", re.DOTALL)

Corners = Sequence[float]  # left, top, right, bottom


def with_boxes_written(conversation: Conversation) -> Conversation:
    """On both sides of a pair."""
    if conversation.rejected:
        conversation = replace(conversation, rejected=with_boxes_written(conversation.rejected))
    if not conversation.boxes:
        return conversation
    remaining = iter(conversation.boxes)

    def write(markers: re.Match[str]) -> str:
        boxes = [box for _ in range(markers[0].count("<bbox>")) for box in next(remaining)]
        thousandths = [[round(SCALE * fraction) for fraction in box.fractions()] for box in boxes]
        return BEGIN + str(thousandths).replace(" ", "") + END

    return replace(conversation.replacing(MARKERS, write), boxes=())


def without_box_tokens(answer: str) -> str:
    """The model also puts them around a short final answer."""
    return answer.replace(BEGIN, "").replace(END, "").strip()


def answer_iou(prediction: str, reference: str) -> float | None:
    """None if the reference has no box."""
    expected = expected_boxes(reference)
    return mean_iou(boxes_of(prediction), expected) if expected else None


def expected_boxes(reference: str) -> list[Corners]:
    # Any four numbers could be a plain answer, so the reference must show that they are a box.
    return boxes_of(reference) if "box" in reference or "[[" in reference else []


def boxes_of(answer: str) -> list[Corners]:
    return [*(boxes_in(" ".join(BETWEEN_TOKENS.findall(answer))) or boxes_in(answer))]
