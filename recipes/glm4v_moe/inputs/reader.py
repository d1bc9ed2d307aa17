"""From the flags to conversations that this model can take."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tunebook import BadRow, InputError
from tunebook.conversations import (
    ANSWERS,
    QUESTIONS,
    TURN_LISTS,
    all_pages,
    check_turns,
    last_answer,
    last_question,
    require_video_support,
    split_reasoning,
    with_last_answer,
)
from tunebook.data import Fields, Media, Reader, Row, Rows, Selection, open_inputs
from tunebook.documents import FINDINGS, Documents, Findings, ReadingOptions
from tunebook.extraction import as_learned, object_in
from tunebook.scorers import take_scorer_fields
from tunebook.training import require_scorable_boxes, require_scorable_text
from tunebook.vlm import CONVERSATION_COLUMNS, Conversation, View, note_text, read_conversation

from ..config import Config
from .boxes import expected_boxes, with_boxes_written
from .turns import ends_thinking, row_thinks, split_at_reasoning

FURTHER_SAMPLES = "further samples"  # in `Fields.numbers`
ASKING, ANSWERING = (*TURN_LISTS, *QUESTIONS, "chosen"), (*TURN_LISTS, *ANSWERS)
# At most, once they are written out. The marks are the template's around a turn or an image.
BYTES_OF_BOX, BYTES_OF_MARKS, BYTES_OF_TOOL_HEADER = 64, 48, 1024


def make_reader(config: Config, *, labelled: bool = True, training: bool = False) -> Reader[Conversation]:
    """Unless they are `labelled`, rows may end in a question. For `training`, --objective says if they are pairs."""
    are_pairs = config.trains_on_pairs if training else None
    return Reader(
        parse=partial(_parse, config, labelled, are_pairs),
        columns=CONVERSATION_COLUMNS,
        shares=_shares,
        asks=Conversation.inputs,
        purpose=f"labelled, pairs: {are_pairs}" if labelled else "unlabelled",
    )


def open_questions(config: Config) -> Selection[Conversation]:
    """The input of `predict`. Under a schema, each of --images is a document of its own."""
    if config.images and config.fields_schema and not config.data_path:
        return open_pages(config)
    if (config.question is None) == (config.data_path is None) or (config.images and config.question is None):
        raise InputError("predict takes either --data-path, or --question with any --images")
    if config.question is None:
        return open_inputs(config, make_reader(config, labelled=False))
    return open_asked(config, [{"query": config.question, "images": all_pages(config.images)}], "--question")


def open_pages(config: Config) -> Selection[Conversation]:
    """A row for each image and each page under --images. One bad file should not hold up the others."""
    found = Documents(ReadingOptions(needs_text=False, is_inbox=True)).rows_of(config.images)
    reader = make_reader(config, labelled=False)

    def parse(row: Fields) -> Conversation:
        if isinstance(findings := row.take(FINDINGS), Findings) and findings.problem:
            raise findings.problem
        page = {"images": [row.take("image")], "query": config.question or config.default_for_row("prompt")}
        row.clear()
        return reader.parse(Fields(page, row.folder))

    policy: Any = "skip" if config.on_bad_row == "stop" else config.on_bad_row
    return open_inputs(replace(config, on_bad_row=policy), replace(reader, parse=parse), found)


def open_asked(config: Config, rows: Iterable[Row], name: str) -> Selection[Conversation]:
    """Rows that come from no file."""
    asked = Rows.from_values(Path(name), enumerate(rows, start=1), fingerprint="")
    return open_inputs(config, make_reader(config, labelled=False), asked)


def _parse(config: Config, labelled: bool, is_pair: bool | None, row: Fields) -> Conversation:
    has_question, has_answer = (any(name in row for name in names) for names in (ASKING, ANSWERING))
    if not has_question and (config.fields_schema or _is_object(row.get("text"))):
        row["query"] = config.default_for_row("prompt")
    if "text" in row and not has_answer and (_is_object(row["text"]) or (config.fields_schema and not has_question)):
        row["response"] = row.pop("text")
    conversation = read_conversation(row, labelled=labelled, pairs=labelled and is_pair is not False)
    check_turns(conversation, needs_answer=labelled and config.needs_references(training=is_pair is not None))
    if labelled:
        take_scorer_fields(row, config)
    labelled &= conversation.has_answer
    if labelled and has_question and _is_object(conversation.messages[-1]["content"].rpartition("</think>")[2]):
        row.settings["prompt"] = re.sub("^(<image>)+", "", last_question(conversation))  # They go there in any case.
    if labelled and config.fields_schema:
        conversation = with_last_answer(conversation, partial(as_learned, config=config, training=is_pair is not None))
    if conversation.rejected:
        check_turns(conversation.rejected, needs_answer=True)
    elif is_pair:
        raise BadRow("it has no rejected answer, which --objective dpo and simpo need. `pairs` makes some")
    for position, (kind, _) in enumerate(conversation.media):
        if kind == "video" and not (position in conversation.views and conversation.views[position].frames):
            require_video_support()
    row.settings |= _own_pixel_limits(conversation, config)
    conversation = _with_mode(conversation, row, config, labelled)
    size = text_bytes(conversation)
    may_be_long = labelled and 1.5 * size > config.max_new_tokens
    answer = len(str(conversation.messages[last_answer(conversation)]).encode()) if may_be_long else 0
    note_text(row, config, size, answer + BYTES_OF_BOX * len(conversation.boxes) * labelled)
    if labelled and (is_pair is None or config.val_ratio or config.reinforces):  # It may be scored.
        _require_scorable(conversation)
    if is_pair is False and len(conversation.messages) > 2 and (further := len(samples_of(conversation, config)) - 1):
        row.numbers[FURTHER_SAMPLES] = further
    if own := [message["content"] for message in conversation.messages if message["role"] == "system"]:
        row.settings["system"] = own[0]
    elif system := config.default_for_row("system"):
        return conversation.with_system(system)
    return conversation


def _is_object(target: object) -> bool:
    return isinstance(target, dict) or (isinstance(target, str) and object_in(target) is not None)


def _require_scorable(conversation: Conversation) -> None:
    _, answer = split_reasoning(with_boxes_written(conversation).messages[last_answer(conversation)]["content"])
    require_scorable_text(answer)
    require_scorable_boxes(expected_boxes(answer))


def samples_of(conversation: Conversation, config: Config) -> list[Conversation]:
    """For training. GRPO draws only the last answer."""
    is_split = config.earlier_reasoning and not config.reinforces
    return split_at_reasoning(conversation, config.thinking) if is_split else [conversation]


def text_bytes(conversation: Conversation) -> int:
    """At least its tokens, without those of its images."""
    size = BYTES_OF_BOX * sum(map(len, conversation.boxes)) if conversation.boxes else 0
    for message in conversation.messages:
        content = message["content"] if len(message) == 2 else str(message)  # with its reasoning and its calls
        for text in [content] if isinstance(content, str) else [part.get("text", "") for part in content]:
            size += len(text.encode()) + BYTES_OF_MARKS
    size += len(str(conversation.tools).encode()) + BYTES_OF_TOOL_HEADER if conversation.tools else 0
    return max(size, text_bytes(conversation.rejected)) if conversation.rejected else size


def _shares(conversation: Conversation) -> list[Media | str]:
    """Without images, the same questions under another system prompt."""
    if conversation.media or conversation.messages[0]["role"] != "system":
        return [*conversation.files()]
    return [" ".join(map(str, [*conversation.inputs()][-1][1:]))]


def _with_mode(conversation: Conversation, row: Fields, config: Config, labelled: bool) -> Conversation:
    """Notes the mode that the row brings along. `Chat` applies --thinking to one that has none."""
    if (own := _own_mode(conversation)) is not None:
        row.settings["thinking"] = own
    elif config.thinking is None and labelled:
        thinks = row.settings["thinking"] = row_thinks(conversation, None)
        if worse := conversation.rejected:  # Both answers must follow the same prompt.
            thinks = row.settings["thinking"] = thinks or row_thinks(worse, None)
            return replace(conversation, thinking=thinks, rejected=replace(worse, thinking=thinks))
    else:
        config.default_for_row("thinking")
        if config.thinking is None:  # A reference in the input of `predict` must not decide.
            return replace(conversation, thinking=True)
    return conversation


def _own_pixel_limits(conversation: Conversation, config: Config) -> dict[str, int | None]:
    """Those that all of its images and videos share."""
    if not conversation.media:
        return {"min_pixels": None, "max_pixels": None}
    views = [conversation.views.get(position, View()) for position in range(len(conversation.media))]
    least, most = views[0].min_pixels, views[0].max_pixels
    are_shared = all((view.min_pixels, view.max_pixels) == (least, most) for view in views)
    if not are_shared or (least or config.min_pixels or 0) > (most or config.max_pixels or math.inf):
        return {}
    return {name: limit for name, limit in (("min_pixels", least), ("max_pixels", most)) if limit}


def _own_mode(conversation: Conversation) -> bool | None:
    for message in reversed(conversation.messages):
        if message["role"] == "user":
            return False if ends_thinking(message["content"]) else conversation.thinking
    return conversation.thinking
