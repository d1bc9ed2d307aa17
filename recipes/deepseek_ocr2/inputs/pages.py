"""From a row to a page: its images, its prompt and its text."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from tunebook import BadRow
from tunebook.data import Fields, GroupName, LeftOut, Media, as_text, find_media, image_size, is_image, load_image
from tunebook.documents import FINDINGS, Cut, Findings, Normalisation, require_scorable_page, take_donut
from tunebook.vlm import Conversation, is_conversation, note_text, parse_conversation, take_rejected

from ..config import Config
from ..model.markup import without_markup
from ..model.published import IMAGE_TOKEN

PROMPTS = {"plain": "<image>\nFree OCR.", "markdown": "<image>\n<|grounding|>Convert the document to markdown."}
IMAGE_COLUMNS = ("image", "images", "image_path", "img", "path", "file", "file_name", "filename")
TEXT_COLUMNS = ("text", "label", "transcription", "ground_truth", "chosen")
DOCUMENT_COLUMNS = ("document_id", "doc_id", "docid", "document", "doc", "document_name", "doc_name", "page_id")
SWITCHES = ("true", "false")
CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


class Rejected(NamedTuple):
    text: str
    is_cut: bool  # It did not end where it stops.


Content = tuple[list[Media], str, str | None, Rejected | None]  # the images, the prompt and the two texts


@dataclass(frozen=True)
class Page:
    images: list[Media]  # none in a row of text alone
    prompt: str  # with one <image> for each
    text: str | None
    document: str | None = None
    cut: Cut | None = None  # if it is one line of its image
    rejected: Rejected | None = None  # in a preference pair

    def load_images(self, dpi: float, white_level: int | None = None) -> list[Image.Image]:
        images = (
            load_image(media, dpi=dpi, white_level=white_level, square_pixels=not self.cut) for media in self.images
        )
        return [self.cut.apply(image) if self.cut else image for image in images]

    def sizes(self, dpi: float) -> list[tuple[int, int]]:
        sizes = (image_size(media, dpi=dpi, square_pixels=not self.cut) for media in self.images)
        return [self.cut.size(size) if self.cut else size for size in sizes]

    def shares(self) -> list[Media | str]:
        """What keeps rows on one side of a split. Lines share the image of their page."""
        own: list[Media | str] = [*self.images] or [self.prompt]
        return [*own, GroupName(f"document {self.document}")] if self.document else own

    def inputs(self) -> list[list[Media | str]]:
        """The model's two own prompts ask for the same text."""
        prompt = self.prompt.replace(IMAGE_TOKEN, "")
        return [[*self.images, str(self.cut), "" if IMAGE_TOKEN + prompt in PROMPTS.values() else prompt]]

    def text_bytes(self) -> int:
        """Of its prompt and its longer text. It has at most so many tokens."""
        return len(self.prompt.encode()) + max(
            len(text.encode()) for text in (self.text or "", (self.rejected or [""])[0])
        )


def parse_page(fields: Fields, *, config: Config, needs_text: bool, is_pair: bool | None = None) -> Page:
    findings = fields.take(FINDINGS) if isinstance(fields.get(FINDINGS), Findings) else Findings()
    if findings.problem:
        raise findings.problem
    fields.notes += findings.notes
    names = [*fields]
    column = next((name for name in DOCUMENT_COLUMNS if isinstance(fields.get(name), str | int | float)), None)
    document = fields.take_text(column) if column else None
    read = _from_conversation if is_conversation(fields) else _from_columns
    images, prompt, text, rejected = read(fields, takes_pairs=is_pair is not False)

    if not images:
        _require_text_alone(fields, prompt, names)
        fields.notes.append("have no image, and are text alone")
    if needs_text and text is None:
        raise BadRow(f"it has no text; its fields are {', '.join(names)}. --columns THEIRS=text names the one")
    if is_pair and rejected is None:
        raise BadRow("it has no rejected text, which --objective dpo and simpo need. `pairs` makes some")
    if needs_text and text is not None and not text.strip():
        fields.notes.append("have an empty text")
    if needs_text and text and CONTROL.search(text):
        fields.notes.append("have control characters in their text, which are learned too")
    whole = full_prompt(prompt or config.default_for_row("prompt"), len(images))
    if prompt:
        fields.settings["prompt"] = _as_flag(whole, len(images)) if images else None
    page = Page(images, whole, text, document, findings.cut, rejected)
    note_text(fields, config, page.text_bytes(), len(text.encode()) + 1 if text and needs_text else 0)
    if needs_text and text and (is_pair is None or config.val_ratio):  # It may be scored.
        normalise = Normalisation(config.unicode_form, config.fold_case, config.fold_whitespace)
        require_scorable_page(text, normalise, without_markup)
    return page


def _as_flag(prompt: str, images: int) -> str:
    """The shortest --prompt that gives this one, so that its spellings count as one."""
    bare = prompt.removeprefix(f"{IMAGE_TOKEN}\n" * images)
    if IMAGE_TOKEN in bare or bare in PROMPTS:
        return prompt
    return next((name for name in PROMPTS if PROMPTS[name] == f"{IMAGE_TOKEN}\n{bare}"), bare)


def _from_columns(fields: Fields, *, takes_pairs: bool) -> Content:
    given = fields.take(*IMAGE_COLUMNS) or []
    images = [find_media(image, fields.folder) for image in (given if isinstance(given, list) else [given])]
    images = fields.take_page(images)
    column = next((name for name in TEXT_COLUMNS if name in fields), None)
    question, text = take_donut(fields, column) or (None, fields.take_text(*TEXT_COLUMNS))
    return images, question or fields.take_text("prompt") or "", text, _take_rejected(fields, text, takes_pairs)


def _take_rejected(fields: Fields, text: str | None, takes_pairs: bool) -> Rejected | None:
    """A column of that name may also say whether a scan was rejected. Then it is left to be listed."""
    if str(fields.get("rejected")).lower() in SWITCHES or not (found := take_rejected(fields)):
        return None
    if not takes_pairs:
        advice = f"To train on the chosen text alone, pass --ignore-fields {found.name}"
        raise BadRow(f"it is a preference pair, which needs --objective dpo. {advice}")
    if (rejected := as_text(found.value, found.name)) == text:
        raise LeftOut("their chosen and rejected texts are the same")
    return Rejected(rejected, found.is_cut)


def _from_conversation(fields: Fields, *, takes_pairs: bool) -> Content:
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


def _require_text_alone(unused: Fields, prompt: str, names: list[str]) -> None:
    """A page whose image was not found would teach the model to make its text up."""
    for name, value in unused.items():
        first = value[0] if isinstance(value, list) and value else value
        is_file = isinstance(first, str) and (is_image(Path(first)) or (first.endswith(".pdf") and "page" in unused))
        if is_file or (isinstance(first, dict) and "bytes" in first):
            raise BadRow(f"it has no image. If {name} holds it, add --columns {name}=image")
    if not prompt.strip() or full_prompt(prompt, 1) in PROMPTS.values():
        raise BadRow(f"it has no image; its fields are {', '.join(names)}. A row of text alone needs its own prompt")


def full_prompt(prompt: str, images: int) -> str:
    """The model was trained with a line break after each image, and no space at the end."""
    prompt = PROMPTS[prompt].removeprefix(f"{IMAGE_TOKEN}\n") if prompt in PROMPTS else prompt.strip()
    if IMAGE_TOKEN not in prompt:
        return f"{IMAGE_TOKEN}\n" * images + prompt
    if prompt.count(IMAGE_TOKEN) != images:
        raise BadRow(f"its prompt has {prompt.count(IMAGE_TOKEN)} {IMAGE_TOKEN} marker(s) but it has {images} image(s)")
    return re.sub(rf"{IMAGE_TOKEN}(?=[^\n])", f"{IMAGE_TOKEN}\n", prompt)
