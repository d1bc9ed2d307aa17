"""From a row to a page: its images, its prompt and its text."""

import re
from dataclasses import dataclass
from typing import Any

from tunebook import BadRow
from tunebook.data import Fields, Media
from tunebook.vlm import (
    Conversation,
    Page,
    PageFormat,
    Rejected,
    is_conversation,
    parse_conversation,
    take_page_columns,
)

from ..config import Config
from ..model.markup import split_layout
from ..model.published import IMAGE_TOKEN

PROMPTS = {"plain": "<image>\nFree OCR.", "markdown": "<image>\n<|grounding|>Convert the document to markdown."}


@dataclass(frozen=True)
class OcrPage(Page):
    def inputs(self) -> list[list[Media | str]]:
        """The model's two own prompts ask for the same text."""
        prompt = self.prompt.replace(IMAGE_TOKEN, "")
        return [[*self.images, str(self.cut), "" if IMAGE_TOKEN + prompt in PROMPTS.values() else prompt]]


def read_page(fields: Fields, config: Config, takes_pairs: bool) -> Page:
    read = _from_conversation if is_conversation(fields) else take_page_columns
    images, prompt, text, rejected = read(fields, takes_pairs=takes_pairs)
    if not images and (not prompt.strip() or full_prompt(prompt, prompt.count(IMAGE_TOKEN) or 1) in PROMPTS.values()):
        return OcrPage([], "", text)  # It has lost its image, and is refused for that.
    whole = full_prompt(prompt or config.default_for_row("prompt"), len(images))
    if prompt:
        fields.settings["prompt"] = _as_flag(whole, len(images)) if images else None
    return OcrPage(images, whole, text, rejected=rejected)


def _as_flag(prompt: str, images: int) -> str:
    """The shortest --prompt that gives this one, so that its spellings count as one."""
    bare = prompt.removeprefix(f"{IMAGE_TOKEN}\n" * images)
    if IMAGE_TOKEN in bare or bare in PROMPTS:
        return prompt
    return next((name for name in PROMPTS if PROMPTS[name] == f"{IMAGE_TOKEN}\n{bare}"), bare)


def _from_conversation(fields: Fields, *, takes_pairs: bool) -> tuple[list[Media], str, str | None, Rejected | None]:
    conversation = parse_conversation(fields, fields.folder, place_unmarked=True, pairs=takes_pairs)
    messages = _question_and_answer(conversation, fields)
    if any(kind != "image" for kind, _ in conversation.media):
        raise BadRow("it has a video, which this model does not take")
    parts = messages[0]["content"]
    prompt = "".join(part.get("text", IMAGE_TOKEN) for part in parts)
    if not any(part.get("text", "").strip() for part in parts):
        prompt = ""
    text = messages[1]["content"] if conversation.has_answer else None
    worse = conversation.rejected
    rejected = Rejected(_question_and_answer(worse, fields)[-1]["content"], worse.is_cut) if worse else None
    return [media for _, media in conversation.media], prompt, text, rejected


def _question_and_answer(conversation: Conversation, fields: Fields) -> list[dict[str, Any]]:
    messages = [each for each in conversation.messages if each["role"] != "system" or each["content"].strip()]
    roles = [message["role"] for message in messages]
    if roles not in (["user"], ["user", "assistant"]):
        raise BadRow(f"this model takes one question and one answer, not turns of {', '.join(roles)}")
    if messages[-1].get("tool_calls"):
        raise BadRow("its answer calls a tool, which this model cannot")
    if conversation.tools or messages[-1].get("reasoning_content"):
        fields.notes.append("have tools or reasoning, which this model has no place for and does not learn")
    return messages


def full_prompt(prompt: str, images: int) -> str:
    """The model was trained with a line break after each image, and no space at the end."""
    prompt = PROMPTS[prompt].removeprefix(f"{IMAGE_TOKEN}\n") if prompt in PROMPTS else prompt.strip()
    if IMAGE_TOKEN not in prompt:
        return f"{IMAGE_TOKEN}\n" * images + prompt
    if prompt.count(IMAGE_TOKEN) != images:
        raise BadRow(f"its prompt has {prompt.count(IMAGE_TOKEN)} {IMAGE_TOKEN} marker(s) but it has {images} image(s)")
    return re.sub(rf"{IMAGE_TOKEN}(?=[^\n])", f"{IMAGE_TOKEN}\n", prompt)


FORMAT = PageFormat(read=read_page, split_layout=split_layout)
