"""Reads pages and their texts: rows, conversations, and folders of pictures with text files beside them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunebook.core import BadRow, InputError, first_few, log
from tunebook.core.data import (
    Media,
    Records,
    Row,
    Rows,
    arrow_files,
    files_under,
    find_media,
    image_rows,
    is_image,
    open_rows,
    read_text,
    text_field,
)
from tunebook.core.vlm import is_conversation, parse_conversation

from .config import Config
from .published import IMAGE_TOKEN

PROMPTS = {"plain": "<image>\nFree OCR.", "markdown": "<image>\n<|grounding|>Convert the document to markdown."}
IMAGE_COLUMNS = ("image", "images", "image_path", "img", "path", "file", "file_name", "filename")
TEXT_COLUMNS = ("text", "label", "transcription", "ground_truth")
TEXT_SUFFIXES = (".gt.txt", ".txt", ".md")


@dataclass(frozen=True)
class Page:
    images: list[Media]
    prompt: str  # with one <image> for each
    text: str | None
    name: str | None  # a picture's path, if it was found in a folder


def open_pages(path: Path, config: Config, *, needs_text: bool = True) -> Records[Page]:
    if (path.is_dir() and not arrow_files(path)) or is_image(path):
        return open_pictures([path], config, needs_text=needs_text)
    rows = open_rows(path, (*IMAGE_COLUMNS, *TEXT_COLUMNS, "prompt"))
    return _parse_rows(rows, config.data_dir or path.parent, config, needs_text)


def open_pictures(paths: Sequence[Path], config: Config, *, needs_text: bool) -> Records[Page]:
    taken: set[Path] = set()

    def describe(image: Path) -> Row:
        beside = [image.with_name(stem + suffix) for stem in (image.stem, image.name) for suffix in TEXT_SUFFIXES]
        found = [path for path in beside if path.is_file()]
        taken.update(found)
        if not needs_text:
            return {}
        if len(found) != 1:
            named = " and ".join(path.name for path in found) or f"none of {', '.join(TEXT_SUFFIXES)}"
            return {"problem": f"{image.name} needs one text file beside it, and has {named}"}
        try:
            # Editors end a file with a line break that is no part of the text.
            return {"text": read_text(found[0]).rstrip("\n")}
        except InputError as error:
            return {"problem": str(error)}

    rows = image_rows(paths, describe=describe, companions=TEXT_SUFFIXES)
    texts = [file for path in paths if path.is_dir() for file in files_under(path) if file.suffix in TEXT_SUFFIXES]
    if needs_text and (orphans := [str(file) for file in texts if file not in taken]):
        log.warning("%d text file(s) have no picture and are left out: %s", len(orphans), first_few(orphans))
    return _parse_rows(rows, Path(), config, needs_text, from_folder=True)


def _parse_rows(rows: Rows, folder: Path, config: Config, needs_text: bool, from_folder: bool = False) -> Records[Page]:
    def parse(row: Row) -> Page:
        if from_folder and "problem" in row:
            raise BadRow(row["problem"])
        if is_conversation(row):
            images, prompt, text = _from_conversation(row, folder)
        else:
            given: object = next((row[name] for name in IMAGE_COLUMNS if name in row), [])
            images = [find_media(image, folder) for image in (given if isinstance(given, list) else [given])]
            prompt, text = text_field(row, "prompt") or "", text_field(row, *TEXT_COLUMNS)
        if not images:
            raise BadRow(f"it has no image; its fields are {', '.join(row)}")
        if needs_text and text is None:
            raise BadRow("it has no text")
        return Page(
            images, _full_prompt(prompt or config.prompt, len(images)), text, row["image"] if from_folder else None
        )

    return Records(rows, parse, config.on_bad_row)


def _from_conversation(row: Row, folder: Path) -> tuple[list[Media], str, str | None]:
    conversation = parse_conversation(row, folder, place_unmarked=True)
    roles = [message["role"] for message in conversation.messages]
    if roles not in (["user"], ["user", "assistant"]):
        raise BadRow(f"this model takes one question and one answer, not turns of {', '.join(roles)}")
    if any(kind != "image" for kind, _ in conversation.media):
        raise BadRow("it has a video, which this model does not take")
    parts = conversation.messages[0]["content"]
    prompt = "".join(part.get("text", IMAGE_TOKEN) for part in parts)
    if not any(part.get("text", "").strip() for part in parts):
        prompt = ""
    text = conversation.messages[1]["content"] if conversation.has_answer else None
    return [media for _, media in conversation.media], prompt, text


def _full_prompt(prompt: str, images: int) -> str:
    """The model was trained with a line break after each image, and no space at the end."""
    prompt = PROMPTS[prompt].removeprefix(f"{IMAGE_TOKEN}\n") if prompt in PROMPTS else prompt.strip()
    if IMAGE_TOKEN not in prompt:
        return f"{IMAGE_TOKEN}\n" * images + prompt
    if prompt.count(IMAGE_TOKEN) != images:
        raise BadRow(f"its prompt has {prompt.count(IMAGE_TOKEN)} {IMAGE_TOKEN} marker(s) but it has {images} image(s)")
    return re.sub(rf"{IMAGE_TOKEN}(?=[^\n])", f"{IMAGE_TOKEN}\n", prompt)
