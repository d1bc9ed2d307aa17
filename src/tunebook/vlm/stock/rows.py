"""Conversations and pages as one kind of record: a page is a conversation of one question and one answer."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tunebook.conversations.answers import check_turns, last_answer, last_question, split_reasoning, with_last_answer
from tunebook.conversations.forms import is_conversation
from tunebook.conversations.reading import Conversation, read_conversation
from tunebook.conversations.values import Message
from tunebook.conversations.writing import pair_row
from tunebook.core.errors import BadRow
from tunebook.data.fields import Fields
from tunebook.data.finding import find_media
from tunebook.data.media import Media, media_digest
from tunebook.data.rows import Row
from tunebook.documents import loop_ends
from tunebook.settings.pages import StockConfig
from tunebook.vlm.generation.mining import Output
from tunebook.vlm.pages.rows import Page, Rejected, take_page_columns
from tunebook.vlm.stock.template import says

MARKER = "<image>"


@dataclass(frozen=True)
class Exchange(Page):
    """Its `text` is the last supervised answer, and its `prompt` all that comes before."""

    conversation: Conversation = field(kw_only=True)
    has_own_prompt: bool = field(default=True, kw_only=True)

    def inputs(self) -> list[list[Media | str]]:
        return [[*asked, str(self.cut)] for asked in self.conversation.inputs()]

    def rewritten(self, rewrite: Callable[[str], str]) -> Page:
        return replace(self, text=rewrite(self.text or ""), conversation=with_last_answer(self.conversation, rewrite))

    def question(self) -> str:
        return last_question(self.conversation) if self.has_own_prompt else ""

    def text_bytes(self) -> int:
        sides = filter(None, (self.conversation, self.conversation.rejected))
        return max(len(json.dumps([side.messages, side.tools], ensure_ascii=False).encode()) for side in sides)


def read_exchange(fields: Fields, config: StockConfig, takes_pairs: bool, *, page_prompt: str) -> Exchange:
    """For a `PageFormat`. `page_prompt` is for images that come without any, unless --prompt gives one."""
    read = _from_turns if is_conversation(fields) or _is_question(fields) else _from_columns
    conversation = read(fields, takes_pairs)
    images, messages = [media for _, media in conversation.media], conversation.messages
    questions = [message["content"] for message in messages if message["role"] == "user"]
    has_own_prompt = any(part.get("text", "").strip() for parts in questions for part in parts)
    if not has_own_prompt and images:
        conversation = _asking(conversation, config.default_for_row("prompt") or page_prompt)
    elif len(questions) == 1:
        fields.settings["prompt"] = "".join(part.get("text", "") for part in questions[0]).strip() if images else None
    if own := [message["content"] for message in messages if message["role"] == "system"]:
        fields.settings["system"] = own[0]
    elif system := config.default_for_row("system"):
        conversation = conversation.with_system(system)

    def answer_of(side: Conversation) -> str:
        answer = side.messages[last_answer(side)]
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in answer.get("tool_calls", ())]
        return "\n".join(filter(None, [split_reasoning(answer["content"])[1], *calls]))

    asked = conversation.messages[: last_answer(conversation) if conversation.has_answer else None]
    worse = conversation.rejected
    return Exchange(
        images,
        json.dumps([asked, conversation.tools], ensure_ascii=False) if images or has_own_prompt else "",
        answer_of(conversation) if conversation.has_answer else None,
        rejected=Rejected(answer_of(worse), worse.is_cut) if worse else None,
        conversation=conversation,
        has_own_prompt=has_own_prompt,
    )


def _is_question(fields: Fields) -> bool:
    """A row of a VQA data set. With a text of its own, it is a page that happens to have such a column."""
    return "question" in fields and not fields.keys() & {"text", "transcription", "ground_truth"}


def _from_turns(fields: Fields, takes_pairs: bool) -> Conversation:
    conversation = read_conversation(fields, pairs=takes_pairs)
    for side in filter(None, (conversation, conversation.rejected)):
        check_turns(side, needs_answer=False)
    if any(kind != "image" for kind, _ in conversation.media):
        raise BadRow("it has a video, which this recipe does not take")
    if conversation.views:
        raise BadRow("it has limits of its own on an image's size, but the model's processor decides those")
    if conversation.boxes:
        raise BadRow("it has boxes in its objects, and each model writes those in its own way. Put them into the text")
    if not conversation.has_answer:
        return conversation
    # What follows the last supervised answer teaches nothing.
    return conversation if conversation.rejected else conversation.up_to(last_answer(conversation) + 1)


def _from_columns(fields: Fields, takes_pairs: bool) -> Conversation:
    images, prompt, text, rejected = take_page_columns(fields, takes_pairs=takes_pairs)
    asked = Conversation([_question(prompt, len(images))], [("image", image) for image in images])
    if system := fields.take_text("system"):
        asked = asked.with_system(system)

    def answered(answer: str, **more: Any) -> Conversation:
        return replace(asked, messages=[*asked.messages, says("assistant", answer)], **more)

    worse = answered(rejected.text, is_cut=rejected.is_cut) if rejected else None
    return asked if text is None else answered(text, rejected=worse)


def _question(prompt: str, images: int) -> Message:
    """The images go where the prompt marks them, or else before it."""
    if MARKER not in prompt:
        return says("user", prompt, images)
    if prompt.count(MARKER) != images:
        raise BadRow(f"its prompt has {prompt.count(MARKER)} {MARKER} marker(s) but it has {images} image(s)")
    first, *rest = ([{"type": "text", "text": text}] * bool(text) for text in prompt.split(MARKER))
    return {"role": "user", "content": [*first, *(part for text in rest for part in ({"type": "image"}, *text))]}


def _asking(conversation: Conversation, prompt: str) -> Conversation:
    messages = [
        _question(prompt, sum(part["type"] == "image" for part in each["content"])) if each["role"] == "user" else each
        for each in conversation.messages
    ]
    return replace(
        conversation, messages=messages, rejected=conversation.rejected and _asking(conversation.rejected, prompt)
    )


def exchange_pair(exchange: Exchange, output: Output, name: Callable[[Media], Any], *, config: StockConfig) -> Row:
    """For a `Miner`. A loop is cut where it has become one, since further repeats would outweigh what led into it."""
    end = min(loop_ends(output.text, exchange.text or ""), default=None)
    conversation, document = exchange.conversation, exchange.document
    if exchange.cut:  # The line becomes an image of its own, which still belongs to its page.
        lines = exchange.load_images(config.dpi, config.white_level)
        conversation = replace(conversation, media=[("image", find_media(line, Path())) for line in lines])
        document = document or media_digest(exchange.images[0])
    row = pair_row(conversation, output.text[:end], name, is_cut=end is not None or not output.stopped)
    return row | ({"doc_id": document} if document else {})
