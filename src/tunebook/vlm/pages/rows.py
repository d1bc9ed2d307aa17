"""From the flags to pages: their images, their prompt and their text."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from PIL import Image

from tunebook.conversations.rejected import take_rejected
from tunebook.core.errors import BadRow, InputError
from tunebook.data.fields import Fields, LeftOut
from tunebook.data.finding import find_media
from tunebook.data.images import image_size, load_image
from tunebook.data.media import Media, is_image
from tunebook.data.opening import open_inputs, open_training
from tunebook.data.pinned_rows import PinnedRows
from tunebook.data.reader import GroupName, Reader
from tunebook.data.rows import as_target, as_text
from tunebook.data.selection import Selection, require_readable
from tunebook.documents import (
    FINDINGS,
    Cut,
    Documents,
    Findings,
    Normalisation,
    ReadingOptions,
    require_scorable_page,
    take_donut,
)
from tunebook.extraction.schema import as_learned, with_schema
from tunebook.scorers.built_in import boxes_in
from tunebook.scorers.judge import Judge, take_scorer_fields
from tunebook.settings.pages import PageConfig
from tunebook.vlm.inputs.lengths import note_text

C = TypeVar("C", bound=PageConfig)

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
    prompt: str  # with one <image> for each. Without images, empty unless the row has a prompt of its own.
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
        return [[*self.images, str(self.cut), self.prompt]]

    def rewritten(self, rewrite: Callable[[str], str]) -> "Page":
        return replace(self, text=rewrite(self.text or ""))

    def question(self) -> str:
        """What tells it from others with its images and text. Runs with different prompts can then be compared."""
        return "" if self.images else self.prompt

    def text_bytes(self) -> int:
        """Of its prompt and its longer text. It has at most so many tokens."""
        return len(self.prompt.encode()) + max(
            len(text.encode()) for text in (self.text or "", (self.rejected or [""])[0])
        )


@dataclass(frozen=True, kw_only=True)
class PageFormat:
    """What a recipe's rows and outputs look like."""

    # Takes a row, the recipe's config, and whether the row may be a preference pair.
    read: Callable[[Fields, Any, bool], Page]
    # From an output to its Markdown, and a `label`, `box` and `text` for each box.
    split_layout: Callable[[str], tuple[str, list[dict[str, Any]]]]
    more_columns: Collection[str] = ()
    # Whether the error rates count the markup too.
    scores_markup: bool = True

    def without_markup(self, text: str) -> str:
        return self.split_layout(text)[0]

    def with_layout(self, row: dict[str, Any]) -> dict[str, Any]:
        text, boxes = self.split_layout(row["prediction"])
        return row | {"text": text, "boxes": boxes}

    def judge(self, records: Selection[Any], config: PageConfig) -> Judge:
        def split_markup(text: str) -> tuple[str, list[Any]]:
            plain, layout = self.split_layout(text)
            return plain, [each["box"] for each in layout] or boxes_in(plain)

        return Judge(records, config, lambda page: page.text, split_markup, normalisation(config))

    def reader(self, config: PageConfig, *, needs_text: bool = True, training: bool = False) -> Reader[Any]:
        """For `training` the objective says whether rows are preference pairs. Otherwise they may be."""
        documents, are_pairs = _documents(config, needs_text), config.trains_on_pairs if training else None
        return Reader(
            parse=partial(self._parse, config=config, needs_text=needs_text, is_pair=are_pairs),
            columns=(*IMAGE_COLUMNS, *TEXT_COLUMNS, "prompt", *self.more_columns),
            open=documents.open,
            find_parts=documents.find_parts,
            shares=lambda page: page.shares(),
            asks=lambda page: page.inputs(),
            purpose=f"texts, pairs: {are_pairs}" if needs_text else "inputs",
        )

    def open_training(
        self, config: C, reader: Reader[Any], pinned: PinnedRows | None
    ) -> tuple[Selection[Any], Selection[Any] | None, C]:
        """As the function of that name does. The config gets the rows' schema, and its scorers are tried."""
        records, held_out = open_training(config, reader, self.reader(config), pinned=pinned)
        if (decided := with_schema(config, records, lambda page: page.text)).schema != config.schema:
            config, records = decided, records.read_by(self.reader(decided, training=True))
            held_out = held_out and require_readable(held_out.read_by(self.reader(config)))
        self.judge(records, config).rehearse(training=True)
        if held_out:
            self.judge(held_out, config).rehearse(training=False)
        return records, held_out, config

    def open_unlabelled(self, config: PageConfig) -> Selection[Any]:
        """The input of `predict`."""
        if bool(config.images) == bool(config.data_path):
            raise InputError("give the images to read with either --images or --data-path")
        rows = _documents(config, needs_text=False).rows_of(config.images) if config.images else None
        return open_inputs(config := for_inbox(config), self.reader(config, needs_text=False), rows)

    def _parse(self, fields: Fields, *, config: PageConfig, needs_text: bool, is_pair: bool | None) -> Page:
        findings = fields.take(FINDINGS) if isinstance(fields.get(FINDINGS), Findings) else Findings()
        if findings.problem:
            raise findings.problem
        fields.notes += findings.notes
        names = [*fields]
        column = next((name for name in DOCUMENT_COLUMNS if isinstance(fields.get(name), str | int | float)), None)
        document = fields.take_text(column) if column else None
        page = replace(self.read(fields, config, is_pair is not False), document=document, cut=findings.cut)
        if needs_text and page.text is not None and config.fields_schema:
            page = page.rewritten(partial(as_learned, config=config, training=is_pair is not None))
        text = page.text

        if not page.images:
            _require_text_alone(fields, page.prompt, names)
            fields.notes.append("have no image, and are text alone")
        if needs_text and text is None and config.needs_references(training=is_pair is not None):
            raise BadRow(f"it has no text; its fields are {', '.join(names)}. --columns THEIRS=text names the one")
        if is_pair and page.rejected is None:
            raise BadRow("it has no rejected text, which --objective dpo and simpo need. `pairs` makes some")
        if needs_text and text is not None and not text.strip():
            fields.notes.append("have an empty text")
        if needs_text and text and CONTROL.search(text):
            fields.notes.append("have control characters in their text, which are learned too")
        note_text(fields, config, page.text_bytes(), len(text.encode()) + 1 if text and needs_text else 0)
        if needs_text and text and (is_pair is None or config.val_ratio or config.reinforces):  # It may be scored.
            require_scorable_page(text, normalisation(config), self.without_markup)
        if needs_text:
            take_scorer_fields(fields, config)
        return page


def normalisation(config: PageConfig) -> Normalisation:
    return Normalisation(config.unicode_form, config.fold_case, config.fold_whitespace)


def for_inbox(config: PageConfig) -> PageConfig:
    """One bad file among --images should not hold up the others."""
    return replace(config, on_bad_row="skip") if config.images and config.on_bad_row == "stop" else config


def _documents(config: PageConfig, needs_text: bool) -> Documents:
    as_lines, is_inbox = config.layout_as == "lines", bool(config.images) and not needs_text
    places = config.values(("encoding", "data_dir"))
    return Documents(ReadingOptions(needs_text=needs_text, as_lines=as_lines, is_inbox=is_inbox, **places))


def take_page_columns(fields: Fields, *, takes_pairs: bool) -> Content:
    """Of a row that is no conversation. The prompt is empty if the row has none."""
    given = fields.take(*IMAGE_COLUMNS) or []
    images = [find_media(image, fields.folder) for image in (given if isinstance(given, list) else [given])]
    images = fields.take_page(images)
    column = next((name for name in TEXT_COLUMNS if name in fields), None)
    question, text = take_donut(fields, column) or (None, column and as_target(fields.pop(column), column))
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


def _require_text_alone(unused: Fields, prompt: str, names: list[str]) -> None:
    """A page whose image was not found would teach the model to make its text up."""
    for name, value in unused.items():
        first = value[0] if isinstance(value, list) and value else value
        is_file = isinstance(first, str) and (is_image(Path(first)) or (first.endswith(".pdf") and "page" in unused))
        if is_file or (isinstance(first, dict) and "bytes" in first):
            raise BadRow(f"it has no image. If {name} holds it, add --columns {name}=image")
    if not prompt.strip():
        raise BadRow(f"it has no image; its fields are {', '.join(names)}. A row of text alone needs its own prompt")
