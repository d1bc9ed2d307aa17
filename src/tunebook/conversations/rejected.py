"""The rejected answer of a preference pair."""

from dataclasses import dataclass
from typing import Any

from tunebook.conversations.attachments import media_parts
from tunebook.conversations.marks import REJECTED
from tunebook.conversations.values import Message, as_switch, from_json, refuse, take_filled
from tunebook.core.errors import BadRow
from tunebook.data.fields import Fields, LeftOut

OWN_INPUTS = ("rejected_images", "rejected_videos", "rejected_audios", "rejected_tools", "rejected_objects")


@dataclass(frozen=True)
class Rejected:
    name: str  # of its field
    value: Any  # a text, turns, or a whole conversation
    is_cut: bool  # It did not end where it stops, so its stop token is not scored.


def take_rejected(row: Fields) -> Rejected | None:
    """Takes it out of the row, under any of the names that trainers give it."""
    found, marks = take_filled(row, *REJECTED), take_filled(row, "rejected_is_cut")
    for name in OWN_INPUTS if found else ():  # ms-swift has them repeated beside `rejected_messages`.
        if name in row and row[name] == row.get(name.removeprefix("rejected_")):
            del row[name]
    refuse(row, OWN_INPUTS, "gives the rejected answer inputs of its own, but both answers must be to one question")
    if len(found) > 1:
        raise BadRow(f"it has rejected answers in {' and '.join(found)}; --ignore-fields drops one")
    if (is_cut := as_switch(marks.get("rejected_is_cut", False))) is None:
        raise BadRow(f"rejected_is_cut must be true or false, not {marks['rejected_is_cut']!r:.40}")
    for name, value in found.items():
        return Rejected(name, from_json(value, name) if name == "rejected_messages" else value, is_cut)
    return None


def count_shared_turns(chosen: list[Message], rejected: list[Message]) -> int:
    """They are the prompt. What follows is compared."""
    if chosen == rejected:
        raise LeftOut("their chosen and rejected answers are the same")
    pairs = [*zip(chosen, rejected, strict=False)]
    shared = next((place for place, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
    if shared == len(pairs):
        raise BadRow(
            "it needs a chosen and a rejected answer, but one of its two conversations only continues the other"
        )
    if any(message["role"] != "assistant" for message in pairs[shared]):
        raise BadRow(f"its chosen and rejected conversations first differ in turn {shared + 1}, which is no answer")
    if media_parts(chosen[shared:] + rejected[shared:]):
        raise BadRow("it has an image or a video after the turn in which its two conversations first differ")
    return shared
