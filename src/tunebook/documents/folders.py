"""A folder of images with their texts, or of PAGE or ALTO files, as rows."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from tunebook.core.errors import BadRow, InputError, first_few, log
from tunebook.core.files import digest
from tunebook.data.fields import LeftOut
from tunebook.data.formats.pdf_tiff import DocumentPage
from tunebook.data.formats.text import read_text
from tunebook.data.media import files_under, is_image, pages_of
from tunebook.data.rows import Row, Rows, Unlabelled, image_rows
from tunebook.data.splits import split_of
from tunebook.documents.formats.xml_files import read_layout
from tunebook.documents.layout import FINDINGS, Findings, Layout, ReadingOptions, layout_rows
from tunebook.documents.pairing import (
    HTML_SUFFIXES,
    TEXT_SUFFIXES,
    XML_SUFFIXES,
    Listings,
    Pairing,
    absolute,
    base_name,
    page_name,
)

COMPANIONS = (*TEXT_SUFFIXES, *HTML_SUFFIXES, *XML_SUFFIXES)
NO_DOCUMENTS = (*COMPANIONS, ".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml", ".log")
NO_TEXT = f"none of {', '.join(TEXT_SUFFIXES)}"
OTHER_PLACES = "An .html, PAGE or ALTO file serves too, and so does a sibling folder of texts"
AS_BOXES = "Convert it to plain text, PAGE XML or a PaddleOCR list. To learn it as it is, give it in a JSON Lines file"
# A line of ICDAR's or YOLO's labels.
BOX = re.compile(r"(-?\d+, ?){7}-?\d+(,.*)?|\d+( [01]\.\d+){4} *")


class Folder:
    """`paths` are folders, images or XML files."""

    def __init__(self, paths: Sequence[Path], reading: ReadingOptions, listings: Listings) -> None:
        self._paths, self._encoding, self._needs_text = paths, reading.encoding, reading.needs_text
        self._as_lines, self._is_inbox = reading.as_lines, reading.is_inbox
        self._files = [
            file for path in map(absolute, paths) for file in (files_under(path) if path.is_dir() else [path])
        ]
        self._images = [*filter(self._is_input, self._files)]
        self._xml = [file for file in self._files if file.suffix.lower() == ".xml"]
        self._pairing, self._layout = Pairing(paths, listings), cache(self._read_layout)
        self._used: dict[Path, list[Path]] = {}  # by image

    def _is_input(self, file: Path) -> bool:
        if self._is_inbox:
            return file.suffix.lower() not in NO_DOCUMENTS
        return is_image(file) or (file.suffix.lower() == ".pdf" and not self._needs_text)

    @property
    def has_images(self) -> bool:
        return bool(self._images)

    @property
    def has_plain_texts(self) -> bool:
        return any(map(self._pairing.plain, self._images))

    @property
    def has_companions(self) -> bool:
        """A JSON file for each image is no table of rows either, though it is not read."""
        return any(self._texts_of(each) or self._pairing.beside(each, [".json"]) for each in self._images) or any(
            isinstance(self._layout(file), Layout) for file in self._xml
        )

    def rows(self) -> Rows:
        root, paths = self._paths[0], self._paths
        if self._xml and not self._images:
            paths = self._images = [*self._xml_by_image]
            if not paths:
                raise InputError(self._why_unused(self._xml[0]))
        rows = image_rows(
            paths, root, lambda image: self._describe(absolute(image)), COMPANIONS, self._is_input, self._expand_all
        )
        if self._needs_text:
            if not any(self._used.values()):
                raise Unlabelled(
                    f"no image in {root} has a text file ({', '.join(TEXT_SUFFIXES)}, .html, PAGE or ALTO)"
                )
            self._report()
        rows.form, rows.encoding = self._form(), self._encoding
        return rows

    def _expand_all(self, described: list[Row]) -> Iterator[tuple[int, Row]]:
        splits = _splits([Path(row["image"]) for row in described], self._paths[0])
        for number, (own, split) in enumerate(zip(described, splits, strict=True), start=1):
            yield from ((number, row | {"split": split}) for row in self._expand(own))

    def _read_layout(self, file: Path) -> Layout | BadRow:
        try:
            return read_layout(file, self._encoding)
        except BadRow as error:
            return error

    @cached_property
    def _xml_by_image(self) -> dict[Path, list[Path]]:
        found: dict[Path, list[Path]] = {}
        for file in self._xml:
            layout = self._layout(file)
            if image := self._pairing.image_of(file, layout.picture if isinstance(layout, Layout) else ""):
                found.setdefault(image, []).append(file)
        return found

    @cached_property
    def _versions(self) -> set[Path]:
        """Images with no text of their own, of a page whose XML file is paired with another image of the folder."""
        images, paired = set(self._images), self._xml_by_image
        pages = {(image.parent, page_name(file)) for image in images & paired.keys() for file in paired[image]}
        taken = {file for image in images & paired.keys() for file in paired[image]}
        derived = {
            self._pairing.declared_image(file, name)
            for file in taken
            for name in getattr(self._layout(file), "other_images", ())
        }

        def is_version(image: Path) -> bool:
            if found := self._texts_of(image):
                return taken.issuperset(found)
            names = (image.name[: dot.start()] for dot in re.finditer(r"\.", image.name))
            return image in derived or any((image.parent, name) in pages for name in names)

        return {*filter(is_version, images - paired.keys())} if taken else set()

    def _texts_of(self, image: Path) -> list[Path]:
        """The files of the first kind that it has. More than one is a bad row."""
        pairing, suffixes = self._pairing, (*TEXT_SUFFIXES, *HTML_SUFFIXES)
        if not self._as_lines and (found := pairing.plain(image) or pairing.beside(image, suffixes)):
            return found
        xml = self._xml_by_image.get(image)
        xml = xml or pairing.beside(image, XML_SUFFIXES) or pairing.nearby(image, XML_SUFFIXES)
        for form in ("PAGE XML", "ALTO"):  # Transkribus exports both.
            if found := [file for file in xml if getattr(self._layout(file), "form", None) == form]:
                return found
        if self._as_lines and xml:
            return xml
        return pairing.plain(image) or pairing.beside(image, suffixes) or pairing.nearby(image, suffixes) or xml

    def _describe(self, image: Path) -> Row:
        """What the fingerprint covers. Stored runs hold it, so even the wording of a problem has to stay."""
        if (self._needs_text or self._as_lines) and image in self._versions:
            return {"is_version": True}
        found = self._texts_of(image) if self._needs_text or self._as_lines else []
        self._used[image] = found = [file for file in found if self._needs_text or file.suffix.lower() == ".xml"]
        if not (found or self._needs_text):
            return {}
        if len(found) != 1:
            names = [file.name if file.parent == image.parent else str(file) for file in found]
            return {"problem": f"{image.name} needs one text file beside it, and has {' and '.join(names) or NO_TEXT}"}
        if found[0].suffix.lower() == ".xml":
            if isinstance(layout := self._layout(found[0]), BadRow):
                return {"problem": str(layout)}
            if self._pairing.is_disputed(found[0], layout.picture):
                advice = "Correct the name in it, or its own"
                return {"problem": f"{found[0]} is named after {image.name}, but names {layout.picture}. {advice}"}
            rows = len(layout.lines) if self._as_lines else 1
            return {"layout": digest(*layout.fingerprint_parts, self._as_lines), "rows": rows}
        try:
            # Editors end a file with a line break that is no part of the text.
            text = read_text(found[0], encoding=self._encoding).rstrip("\n")
        except InputError as error:
            return {"problem": str(error)}
        if found[0].suffix.lower() in HTML_SUFFIXES and re.search(r"class=[\"']ocr_(page|line)", text):
            return {"problem": f"{found[0].name} is hOCR, which is not read here. Convert it to ALTO or text"}
        return {"text": text}

    def _expand(self, described: Row) -> Iterator[Row]:
        name, image = described["image"], absolute(Path(described["image"]))
        common = {"id": name, "image": name, "document": f"{image.parent}/{base_name(image)}"}
        if problem := described.get("problem"):
            problem += f". {OTHER_PLACES}" * problem.endswith(NO_TEXT)
            yield common | {FINDINGS: Findings(problem=BadRow(problem))}
        elif described.get("is_version"):
            yield common | {FINDINGS: Findings(problem=LeftOut("their page's XML file names another image of it"))}
        elif "layout" not in described and not self._needs_text:
            yield from (common | row for row in _page_rows(Path(name)))
        elif _is_list_of_boxes(described.get("text", "")):
            problem = f"the text of {image.name} is a list of boxes, as in ICDAR's or YOLO's labels. {AS_BOXES}"
            yield common | {FINDINGS: Findings(problem=BadRow(problem))}
        elif "layout" not in described:
            text = described.get("text")
            yield common | {"text": text, FINDINGS: Findings(notes=_doubts(text or ""))}
        elif image not in self._used:  # It has gone since the run began. Its rows keep their places.
            yield from [common | {"text": ""}] * max(1, described["rows"])
        else:
            layout = self._layout(self._used[image][0])
            assert isinstance(layout, Layout)
            declared = Path(layout.picture.replace("\\", "/"))
            notes = ("are paired by name with an XML file that names another image",)
            for row in layout_rows(layout, name, as_lines=self._as_lines, needs_text=self._needs_text):
                if is_image(declared) and base_name(declared) != base_name(image):
                    row[FINDINGS] = replace(row[FINDINGS], notes=row[FINDINGS].notes + notes)
                yield common | row

    def _why_unused(self, file: Path) -> str:
        if isinstance(layout := self._layout(file), BadRow):
            return str(layout)
        image = layout.picture or "its image"
        return f"{file} is {layout.form}, but {image} is not beside it, in the folder above or in ../images"

    def _report(self) -> None:
        used = {file for files in self._used.values() for file in files}
        unused = [str(file) for file in self._files if file.suffix.lower() in COMPANIONS and file not in used]
        if unused:
            log.warning(
                "%d text file(s) are left out, since they have no image or it has another text: %s",
                len(unused),
                first_few(unused),
            )
        elsewhere = {file.parent for files in self._used.values() for file in files}
        if elsewhere := elsewhere - {image.parent for image in self._used}:
            log.info("%s: texts are taken from %s", self._paths[0], first_few(sorted(map(str, elsewhere))))

    def _form(self) -> str:
        files = [found[0] for found in self._used.values() if found]
        kinds = Counter(
            getattr(self._layout(file), "form", "XML") if file.suffix.lower() == ".xml" else "text" for file in files
        )
        counts = " and ".join(f"{count} {kind}" for kind, count in kinds.items())
        return f"images with {counts} file(s)" if kinds else "images"


def _page_rows(file: Path) -> list[Row]:
    if re.search(r"[\ud800-\udfff]", str(file)):
        return [{FINDINGS: Findings(problem=BadRow(f"the name of {file} is not in UTF-8. Rename it"))}]
    try:
        pages = pages_of(file)
    except BadRow as error:
        return [{FINDINGS: Findings(problem=error)}]
    return [{"id": str(page), "image": page} if isinstance(page, DocumentPage) else {} for page in pages]


def _is_list_of_boxes(text: str) -> bool:
    return bool(text) and all(map(BOX.fullmatch, filter(None, text.split("\n"))))


def _doubts(text: str) -> tuple[str, ...]:
    """About a file that is more likely a mistake than a transcription."""
    if re.search(r"<(head|style|script)[\s>]", text, re.IGNORECASE):
        return ("have an HTML head, style or script in their text, which is learned as it is written",)
    return ()


def _splits(images: Sequence[Path], root: Path) -> list[str | None]:
    """By the first folder below the root that names one, or by the images' own names if each of them does."""
    depth = len(root.parts)
    places = [path.parts[depth:-1] if path.parts[:depth] == root.parts else () for path in images]
    named = {name: split_of(name) for name in {name for place in places for name in place}}
    if "train" not in named.values():  # Then a folder such as `blood test` is just a folder.
        named = {name: split for name, split in named.items() if name.isalpha()}
    splits = [next(filter(None, map(named.get, place)), None) for place in places]
    if not any(splits) and all(split_of(path.stem) for path in images):
        own = [split_of(path.stem) for path in images]
        return own if "train" in own else splits
    return splits
