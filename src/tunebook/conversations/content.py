"""A turn's content as a list of parts: text, images and videos."""

import re
from typing import Any

from tunebook.conversations.attachments import KINDS, media_part, split_at_markers
from tunebook.conversations.marks import drop_other_marks
from tunebook.conversations.values import Message
from tunebook.core.errors import BadRow
from tunebook.data.fields import Fields
from tunebook.data.rows import as_text

PLACEHOLDER = re.compile(r"<IMG_CONTEXT>\n?|<(?:image|video)>\n?")
INLINE_IMAGE = re.compile(r"<img>(.*?)</img>")
NO_AUDIO = "it has audio, which this model does not take"


def is_data(content: Any) -> bool:
    """Whether a tool's result is a JSON value, and not a list of parts."""
    if isinstance(content, list):
        objects = [item for item in content if isinstance(item, dict)]
        return not objects or any(item.keys().isdisjoint(("type", "text", *KINDS)) for item in objects)
    return isinstance(content, dict)


def plain_parts(content: Any) -> str | list[Message] | None:
    """Its text, or its parts if it has images. None if it needs a closer look."""
    if not isinstance(content, list):
        return as_text(content, "a turn's content") if isinstance(content, str) else None
    parts, texts = [], []
    for given in content:
        kind = given.get("type") if isinstance(given, dict) and len(given) <= 2 else None
        value = given.get(kind) if kind in ("text", "image", "image_url") else None
        value = value.get("url") if kind == "image_url" and isinstance(value, dict) and len(value) == 1 else value
        if kind == "text" and value is not None:
            texts.append(as_text(value, "a turn's content"))
            parts.append({"type": "text", "text": texts[-1]})
        elif isinstance(value, str) and value:
            parts.append({"type": "image", "source": value})
        elif kind == "image" and len(given) == 1:
            parts.append({"type": "image"})
        else:
            return None
    return "".join(texts) if len(texts) == len(parts) else parts


def read_part(given: Any, turn: Fields) -> Message:
    if not isinstance(given, dict):
        return {"type": "text", "text": as_text(given, "a turn's content")}
    part = turn.inner(given, "content")
    drop_other_marks(part)
    return typed_part(part)


def typed_part(part: Fields) -> Message:
    given = part.take("type") or next((name for name in (*KINDS, "image_url", "video_url") if name in part), "text")
    kind = str(given).removeprefix("input_").removeprefix("output_").removesuffix("_url")
    if kind in ("text", "refusal"):
        return {"type": "text", "text": as_text(part.take(kind, "value", "content"), "a turn's content")}
    if kind in KINDS:
        return media_part(kind, part)
    if kind == "audio":
        raise BadRow(NO_AUDIO)
    raise BadRow(f"it has a content part of type {given}; text, images and videos are supported")


def joined(parts: list[Message], role: str) -> str:
    if any(part["type"] != "text" for part in parts):
        raise BadRow(f"only user turns and tool results can hold images or videos, not the {role}'s")
    return "".join(part["text"] for part in parts)


def with_markers_placed(parts: list[Message]) -> list[Message]:
    texts = [part for part in parts if part["type"] == "text"]
    if len(texts) == len(parts):
        return text_parts("".join(part["text"] for part in parts))
    # The parts already place the media. Some tools repeat each place as a marker in the text.
    if sum(len(PLACEHOLDER.findall(part["text"])) for part in texts) == len(parts) - len(texts):
        for part in texts:
            part["text"] = PLACEHOLDER.sub("", part["text"])
    return parts


def text_parts(text: str) -> list[Message]:
    if "<" not in text:
        return [{"type": "text", "text": text}] if text else []
    parts: list[Message] = []
    for position, stretch in enumerate(INLINE_IMAGE.split(text)):
        parts += [{"type": "image", "source": stretch}] if position % 2 else split_at_markers(stretch)
    return parts
