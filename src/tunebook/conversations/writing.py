"""Writes a conversation as the row of a preference pair."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from tunebook.conversations.answers import last_answer, split_reasoning
from tunebook.conversations.options import View
from tunebook.conversations.reading import Conversation
from tunebook.data.media import Media
from tunebook.data.rows import Row

CHARACTERS_PAST_REFERENCE = 200  # that are kept of an answer that does not stop
ROW_NAMES = {"start": "video_start", "end": "video_end", "frame_count": "nframes"}  # of a `View`'s settings


def pair_row(conversation: Conversation, output: str, name: Callable[[Media], Any], *, is_cut: bool) -> Row:
    """With `output` as the rejected answer. `name` turns an image or a video into the value that names it."""
    *prompt, chosen = conversation.messages[: last_answer(conversation) + 1]
    reasoning, answer = split_reasoning(output)
    if is_cut:
        answer = answer[: len(chosen["content"]) + CHARACTERS_PAST_REFERENCE]
    parts = _media_parts(conversation, name)
    for place, message in enumerate(prompt):
        if isinstance(content := message["content"], list):
            prompt[place] = message | {"content": [part if part["type"] == "text" else next(parts) for part in content]}
    rejected = {"role": "assistant", "content": answer} | ({"reasoning_content": reasoning} if reasoning else {})
    options = {"tools": conversation.tools, "enable_thinking": conversation.thinking}
    row = {"prompt": prompt, "chosen": [chosen], "rejected": [rejected], "rejected_is_cut": is_cut}
    return row | {key: value for key, value in options.items() if value is not None}


def _media_parts(conversation: Conversation, name: Callable[[Media], Any]) -> Iterator[Row]:
    for place, (kind, media) in enumerate(conversation.media):
        settings = asdict(view := conversation.views.get(place, View())) | {"frames": None, "low_detail": None}
        part = {"type": kind, kind: [*map(name, view.frames)] or name(media)}
        part |= {ROW_NAMES.get(key, key): value for key, value in settings.items() if value}
        yield part | ({"detail": "low"} if view.low_detail else {})
