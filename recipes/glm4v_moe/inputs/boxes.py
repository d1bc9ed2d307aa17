"""Boxes as GLM writes them, and how well two answers' boxes agree."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tunebook.vlm import Conversation

BEGIN, END = "<|begin_of_box|>", "<|end_of_box|>"
SCALE = 1000
# Markers that stand together become one list. A row may have put the tokens around them itself.
MARKERS = re.compile(rf"{re.escape(BEGIN)}(?:<bbox>)+{re.escape(END)}|(?:<bbox>)+")
FOUR_NUMBERS = re.compile(r"[\[(]" + ",".join([r"\s*(\d+(?:\.\d+)?)\s*"] * 4) + r"[\])]")
BETWEEN_TOKENS = re.compile(f"{re.escape(BEGIN)}(.*?){re.escape(END)}", re.DOTALL)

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
    """Boxes are paired, best first, and one that is left over counts as 0. None if the reference has no box."""
    # Any four numbers could be a plain answer, so the reference must show that they are a box.
    expected = _boxes_in(reference) if "box" in reference or "[[" in reference else []
    if not expected:
        return None
    found = _boxes_in(prediction)
    pairs = {(i, j): _iou(ours, theirs) for i, ours in enumerate(found) for j, theirs in enumerate(expected)}
    total, paired_found, paired_expected = 0.0, set(), set()
    for i, j in sorted(pairs, key=pairs.__getitem__, reverse=True):
        if i not in paired_found and j not in paired_expected:
            total += pairs[i, j]
            paired_found.add(i)
            paired_expected.add(j)
    return total / max(len(found), len(expected))


def _boxes_in(answer: str) -> list[Corners]:
    numbers = FOUR_NUMBERS.findall(" ".join(BETWEEN_TOKENS.findall(answer))) or FOUR_NUMBERS.findall(answer)
    return [[*map(float, box)] for box in numbers]


def _iou(first: Corners, second: Corners) -> float:
    overlap = _area([*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:])])
    union = _area(first) + _area(second) - overlap
    return overlap / union if union else float(first == second)


def _area(box: Corners) -> float:
    return max(0.0, box[2] - box[0]) * max(0.0, box[3] - box[1])
