"""From a row to a `Conversation`."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tunebook.conversations.attachments import (
    KINDS,
    keep_as_text,
    mark_first_question,
    media_parts,
    place_listed,
    resolve,
    take_listed,
)
from tunebook.conversations.boxes import Box, take_objects
from tunebook.conversations.content import NO_AUDIO
from tunebook.conversations.forms import take_rejected_turns, take_turns
from tunebook.conversations.marks import ROW_MARKS, check_row_marks
from tunebook.conversations.options import ROW_SETTINGS, View, take_row_settings
from tunebook.conversations.rejected import Rejected, count_shared_turns, take_rejected
from tunebook.conversations.tool_results import put_results_in_order
from tunebook.conversations.turns import Transcript
from tunebook.conversations.values import Message, as_list, from_json, map_texts, take_filled
from tunebook.core.errors import BadRow
from tunebook.data.fields import Fields, LeftOut
from tunebook.data.formats.json_csv import lower_keys
from tunebook.data.media import Media
from tunebook.data.rows import Row


@dataclass(frozen=True)
class Conversation:
    """Messages as chat templates take them. A user's content is a list of parts; the others' is text.

    Only `read_conversation` sets the fields from `unsupervised` to `boxes`, or gives a tool's result as parts.
    """

    messages: list[Message]
    media: list[tuple[str, Media]]  # "image" or "video", in the order of their parts
    tools: list[Any] | None = None
    unsupervised: frozenset[int] = frozenset()  # the answers that are only context, by their place in `messages`
    thinking: bool | None = None  # the row's own mode
    views: Mapping[int, View] = field(default_factory=dict)  # by the place in `media`
    boxes: Sequence[Sequence[Box]] = ()  # for each <bbox> in the messages
    # In a preference pair: the whole conversation with the rejected answer. The turns that both share are context.
    rejected: "Conversation | None" = None
    is_cut: bool = False  # Its last answer did not end where it stops.

    @property
    def has_answer(self) -> bool:
        return self.messages[-1]["role"] == "assistant"

    def files(self) -> list[Media]:
        """Its images and videos, with every frame of a video that is given as images."""
        return [media for _, media in self.media] + [frame for view in self.views.values() for frame in view.frames[1:]]

    def inputs(self) -> Iterator[list[Media | str]]:
        """For `Reader.asks`: what each supervised or awaited answer follows, without the answers before it."""
        asked: list[Media | str] = []
        media = iter(enumerate(self.media))
        for place, message in enumerate(self.messages):
            if message["role"] == "assistant":
                if place not in self.unsupervised:
                    yield asked[:]
            elif isinstance(content := message["content"], str):
                asked.append(content)
            else:  # Where an image stands in its question makes no other input.
                asked.append("".join([part.get("text", "") for part in content]))
                for number, (_, file) in [next(media) for part in content if part["type"] != "text"]:
                    view = self.views.get(number)
                    asked += [file, *view.frames, f"{view.start} {view.end}"] if view and view.is_clip else [file]
        if not self.has_answer:
            yield asked

    def up_to(self, count: int) -> "Conversation":
        """Its first messages. Any boxes must have been written into them."""
        files = len(media_parts(self.messages[:count]))
        return replace(
            self,
            messages=self.messages[:count],
            media=self.media[:files],
            views={place: view for place, view in self.views.items() if place < files},
            unsupervised=frozenset(place for place in self.unsupervised if place < count),
        )

    def with_system(self, system: str) -> "Conversation":
        return replace(
            self,
            messages=[{"role": "system", "content": system}, *self.messages],
            unsupervised=frozenset(place + 1 for place in self.unsupervised),
            rejected=self.rejected and self.rejected.with_system(system),
        )

    def replacing(self, pattern: re.Pattern[str], write: Callable[[re.Match[str]], str]) -> "Conversation":
        """With `pattern.sub` applied to every text in its messages, in order."""
        return replace(self, messages=map_texts(self.messages, lambda text: pattern.sub(write, text)))


def read_conversation(row: Fields, *, labelled: bool = True, pairs: bool = False) -> Conversation:
    """Takes a conversation out of `row`, in any form of docs/conversations.md. The caller must honour all its fields.

    Without `labelled` it is only to be answered, so that marks on its answers count for nothing. Without `pairs`, a
    labelled row with a rejected answer is a `BadRow`.
    """
    if pairs and (rejected := take_rejected(row)):
        return _read_pair(row, rejected, place_unmarked=True)
    return _read(row, row.folder, place_unmarked=True, labelled=labelled)


def parse_conversation(row: Row, folder: Path, *, place_unmarked: bool = False, pairs: bool = False) -> Conversation:
    """For a caller that uses `messages`, `media` and `tools` alone: a row that needs more is a `BadRow`.

    Relative paths start at `folder`. With `place_unmarked`, the images of a row that has no marker at all go before its
    first question. What is used is taken out of `Fields`, while a plain dict stays as it is.
    """
    fields = row if isinstance(row, Fields) else Fields(lower_keys(row), folder)
    if pairs and (rejected := take_rejected(fields)):
        found = _read_pair(fields, rejected, place_unmarked=place_unmarked)
    else:
        found = _read(fields, folder, place_unmarked=place_unmarked, labelled=True)
    if found.unsupervised:
        raise BadRow("it turns off the loss for one answer, but every answer is supervised")
    if found.thinking is not None:
        raise BadRow("it sets enable_thinking for itself, which this recipe does not support")
    if found.views:
        raise BadRow("it has a clip, a list of frames or limits of its own on size, which this recipe does not support")
    if found.boxes:
        raise BadRow("it has boxes in its objects, which this recipe does not support; write them into the text")
    if found.media and any(each["role"] == "tool" and isinstance(each["content"], list) for each in found.messages):
        raise BadRow("it has an image or a video in a tool's result, which this recipe does not support")
    return found


def _read_pair(row: Fields, rejected: Rejected, *, place_unmarked: bool) -> Conversation:
    twin = row.twin()
    better = _read(row, row.folder, place_unmarked=place_unmarked, labelled=True)
    worse = _read(twin, row.folder, place_unmarked=place_unmarked, labelled=True, rejected=rejected)
    shared = count_shared_turns(better.messages, worse.messages)
    if (better.media, better.views) != (worse.media, worse.views):
        raise BadRow("its chosen and rejected conversations have different images or videos")

    def after_prompt(side: Conversation) -> Conversation:
        answers = {place for place, message in enumerate(side.messages) if message["role"] == "assistant"}
        context = side.unsupervised | {place for place in answers if place < shared}
        if context == answers:
            raise LeftOut("the loss is off for their chosen or their rejected answer")
        return replace(side, unsupervised=context)

    return replace(after_prompt(better), rejected=replace(after_prompt(worse), is_cut=rejected.is_cut))


def _read(
    row: Fields, folder: Path, *, place_unmarked: bool, labelled: bool, rejected: Rejected | None = None
) -> Conversation:
    if ("audios" in row or "audio" in row) and take_filled(row, "audios", "audio"):
        raise BadRow(NO_AUDIO)
    if labelled and not ROW_MARKS.isdisjoint(row):
        check_row_marks(row)

    transcript = Transcript(row, place_unmarked)
    if rejected:
        take_rejected_turns(row, transcript, rejected)
    else:
        take_turns(row, transcript, labelled=labelled)
    messages, unsupervised = transcript.messages, frozenset(transcript.unsupervised if labelled else ())
    roles = [message["role"] for message in messages]
    if "user" not in roles:
        raise BadRow("it has no user turn")
    if unsupervised and len(unsupervised) == roles.count("assistant"):
        raise LeftOut("the loss is off for all their answers")

    parts, media, views = _placed_media(row, transcript, place_unmarked), [], {}
    if transcript.answered:  # Only now, since the row lists its files in the order of its own turns.
        put_results_in_order(transcript)
        parts = media_parts(messages)
    settings, thinking = ({}, None) if ROW_SETTINGS.isdisjoint(row) else take_row_settings(row, parts)
    for position, part in enumerate(parts):
        file, view = resolve(part, folder, settings)
        media.append((part["type"], file))
        if view:
            views[position] = view
    if media:
        media = [*zip((kind for kind, _ in media), row.take_page([file for _, file in media]), strict=True)]
    boxes: list[list[Box]] = []
    if "objects" in row:
        messages, boxes = take_objects(row, messages, [file for kind, file in media if kind == "image"])
    tools = _take_tools(row) if "tools" in row or "functions" in row else None
    return Conversation(messages, media, tools, unsupervised, thinking, views, boxes)


def _placed_media(row: Fields, transcript: Transcript, place_unmarked: bool) -> list[Message]:
    messages, parts = transcript.messages, media_parts(transcript.messages)
    # Empty lists may stay in the row. Skipping them matters in a million rows.
    listed = [(kind, value) for kind in KINDS for value in take_listed(row, kind)] if any(row.values()) else []
    listed += transcript.listed
    if not (listed or parts):
        return []
    if parts and (absent := {part["type"] for part in parts} - {kind for kind, _ in listed}):
        keep_as_text(row, messages, absent - {part["type"] for part in parts if len(part) > 1})
        if not (parts := media_parts(messages)) and not listed:
            return []
    if place_unmarked and not parts:
        mark_first_question(row, messages, [kind for kind, _ in listed])
    for kind in KINDS:
        values = [value for own, value in listed if own == kind]
        if values or any(part["type"] == kind and "source" not in part for part in parts):
            place_listed(row, messages, kind, values)
    return media_parts(messages)


def _take_tools(row: Fields) -> list[Any] | None:
    tools = as_list(from_json(row.take("tools") or None, "tools"))
    functions = as_list(from_json(row.take("functions") or None, "functions"))
    return tools + [{"type": "function", "function": function} for function in functions] or None
