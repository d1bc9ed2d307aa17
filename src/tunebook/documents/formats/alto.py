"""ALTO, versions 1 to 4. Tags come without their namespace."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from tunebook.core.errors import BadRow
from tunebook.documents.cuts import Point
from tunebook.documents.layout import UNORDERED, Layout, Line, outline_of, size_of

SOFT_HYPHEN = "\xad"


def read_alto(root: Element) -> Layout:
    """Raises `ValueError`, or `BadRow` for a valid file."""
    pages = root.findall("Layout/Page")
    if not pages:
        raise ValueError("it has no Page")
    if len(pages) > 1:
        raise BadRow(f"is ALTO for {len(pages)} pages. Export a file and an image for each page")
    page = pages[0]
    size = size_of(page.get("WIDTH"), page.get("HEIGHT"))
    # Other units become pixels by the page's size.
    is_placed = bool(size) or root.findtext("Description/MeasurementUnit", "pixel").strip() == "pixel"

    # The schema has the bottom margin before the body.
    areas = sorted(page, key=lambda area: area.tag == "BottomMargin")
    listed = dict.fromkeys(_listed_lines(root, page))
    rest = dict.fromkeys(line for line in _chained_lines(areas) if line not in listed)
    lines = [Line(_text(line), _outline(line) if is_placed else (), line.get("ID")) for line in (*listed, *rest)]
    image = root.findtext("Description/sourceImageInformation/fileName", "").strip()
    return Layout("ALTO", image, lines, size, UNORDERED if listed and any(map(_text, rest)) else None)


def _listed_lines(root: Element, page: Element) -> Iterator[Element]:
    """The `ReadingOrder` of version 4.3 may name blocks, lines, words or glyphs."""
    lines_of = {element.get("ID"): [*element.iter("TextLine")] for element in page.iter()}
    lines_of |= {part.get("ID"): [line] for line in page.iter("TextLine") for part in line.iter()}
    for reference in root.iterfind("ReadingOrder//ElementRef"):
        for name in reference.get("REF", "").split():
            yield from lines_of.get(name, ())


def _chained_lines(areas: list[Element]) -> Iterator[Element]:
    """A block's IDNEXT names the one that follows it. A line may come more than once."""
    blocks = [element for area in areas for element in area.iter() if element.tag != "TextLine"]
    by_id = {block.get("ID"): block for block in blocks if block.get("ID")}
    followers = {by_id.get(block.get("IDNEXT")) for block in blocks}
    seen: set[Element] = set()

    def walk(block: Element | None) -> Iterator[Element]:
        while block is not None and block not in seen:
            seen.add(block)
            for child in block:
                if child.tag == "TextLine":
                    yield child
                elif child not in followers:
                    yield from walk(child)
            block = by_id.get(block.get("IDNEXT"))

    for start in (*areas, *blocks):  # The blocks of a ring all follow another.
        yield from walk(start)


def _text(line: Element) -> str:
    """As printed: a divided word keeps its hyphen, and SUBS_CONTENT is not used. Some tools write no SP."""
    between = " " if line.find("SP") is None else ""
    pieces = {"String": between + "{}", "SP": " ", "HYP": "{}"}
    text = "".join(pieces.get(part.tag, "").format(part.get("CONTENT", "")) for part in line).strip()
    return re.sub(f"-?{SOFT_HYPHEN}$", "-", text)


def _outline(line: Element) -> tuple[Point, ...]:
    if (polygon := line.find("Shape/Polygon")) is not None:
        return outline_of(re.findall(r"[^\s,()]+", polygon.get("POINTS", "")))
    if not {"HPOS", "VPOS", "WIDTH", "HEIGHT"} <= line.attrib.keys():
        return ()
    left, top, width, height = (float(line.attrib[name]) for name in ("HPOS", "VPOS", "WIDTH", "HEIGHT"))
    return outline_of((left, top, left + width, top + height))
