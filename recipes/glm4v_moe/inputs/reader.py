"""From the flags to conversations that this model can take."""

import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from tunebook import BadRow, InputError
from tunebook.conversations import all_pages, check_turns, require_video_support
from tunebook.data import Fields, Reader, Row, Rows, Selection, open_inputs
from tunebook.vlm import CONVERSATION_COLUMNS, Conversation, View, read_conversation

from ..config import Config
from .turns import ends_thinking


def make_reader(config: Config, *, labelled: bool = True, training: bool = False) -> Reader[Conversation]:
    """Unless they are `labelled`, rows may end in a question. For `training`, --objective says if they are pairs."""
    are_pairs = config.trains_on_pairs if training else None
    return Reader(
        parse=partial(_parse, config, labelled, are_pairs),
        columns=CONVERSATION_COLUMNS,
        shares=Conversation.files,
        purpose=f"labelled, pairs: {are_pairs}" if labelled else "unlabelled",
    )


def open_questions(config: Config) -> Selection[Conversation]:
    """The input of `predict`."""
    if (config.question is None) == (config.data_path is None) or (config.images and config.question is None):
        raise InputError("predict takes either --data-path, or --question with any --images")
    if config.question is None:
        return open_inputs(config, make_reader(config, labelled=False))
    return open_asked(config, [{"query": config.question, "images": all_pages(config.images)}], "--question")


def open_asked(config: Config, rows: Iterable[Row], name: str) -> Selection[Conversation]:
    """Rows that come from no file."""
    asked = Rows.from_values(Path(name), enumerate(rows, start=1), fingerprint="")
    return open_inputs(config, make_reader(config, labelled=False), asked)


def _parse(config: Config, labelled: bool, is_pair: bool | None, row: Fields) -> Conversation:
    conversation = read_conversation(row, labelled=labelled, pairs=labelled and is_pair is not False)
    check_turns(conversation, needs_answer=labelled)
    if conversation.rejected:
        check_turns(conversation.rejected, needs_answer=True)
    elif is_pair:
        raise BadRow("it has no rejected answer, which --objective dpo and simpo need. `pairs` makes some")
    for position, (kind, _) in enumerate(conversation.media):
        if kind == "video" and not (position in conversation.views and conversation.views[position].frames):
            require_video_support()
    row.settings |= _own_pixel_limits(conversation, config)
    if (thinking := _own_mode(conversation)) is None:
        config.default_for_row("thinking")  # `Chat` applies it, if there is one.
    else:
        row.settings["thinking"] = thinking
    if own := [message["content"] for message in conversation.messages if message["role"] == "system"]:
        row.settings["system"] = own[0]
    elif system := config.default_for_row("system"):
        return conversation.with_system(system)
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
    questions = [message["content"] for message in conversation.messages if message["role"] == "user"]
    return False if questions and ends_thinking(questions[-1]) else conversation.thinking
