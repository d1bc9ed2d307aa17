"""ALTO, versions 1 to 4. Tags come without their namespace."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from xml.etree.ElementTree import Element

from tunebook.core.errors import BadRow
from tunebook.documents.cuts import Point
from tunebook.documents.layout import UNORDERED, Layout, Line, outline_of, quarter_turns, size_of
from tunebook.documents.order import around, down_the_column, in_spoken_order

SOFT_HYPHEN = "\xad"
INHERITED = ("ROTATION", "BASEDIRECTION")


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
    lines = {}
    for block, settings in _settings(page, {}):
        for line in block.findall("TextLine"):
            turns = quarter_turns(float(settings.get("ROTATION", 0)))
            text = _text(line, turns, line.get("BASEDIRECTION", settings.get("BASEDIRECTION")) == "rtl")
            lines[line] = Line(text, _outline(line) if is_placed else (), line.get("ID"), turns=turns)
    listed, rest = _blocks(root, page, areas, lines)
    before, after = around(listed, rest)
    image = root.findtext("Description/sourceImageInformation/fileName", "").strip()
    note = UNORDERED if listed and any(line.text for line in after) else None
    return Layout("ALTO", image, before + listed + after, size, note, may_be_unfinished=True)


def _settings(parent: Element, outer: dict[str, str]) -> Iterator[tuple[Element, dict[str, str]]]:
    """It and each block in it, with the attributes that hold there."""
    own = outer | {name: parent.attrib[name] for name in INHERITED if parent.get(name)}
    yield parent, own
    for child in parent:
        if child.tag != "TextLine":
            yield from _settings(child, own)


def _blocks(
    root: Element, page: Element, areas: list[Element], lines: dict[Element, Line]
) -> tuple[list[Line], list[list[Line]]]:
    """The lines that the reading order places, and the other blocks."""
    parents = {line: block for block in page.iter() for line in block if line in lines}
    placed = {line: names_line for line, names_line in _listed_lines(root, page) if line in lines}
    others = dict.fromkeys(line for line in _chained_lines(areas) if line in lines and line not in placed)

    def in_order(elements: Iterable[Element]) -> Iterator[list[Line]]:
        for _, block in groupby(elements, parents.get):
            own = [*block]
            found = [lines[line] for line in own]
            yield found if any(map(placed.get, own)) or any(map(_runs_left, own)) else down_the_column(found)

    return [*chain(*in_order(placed))], [*in_order(others)]


def _runs_left(line: Element) -> bool:
    """Text that is upside down without saying so shows only in its baseline."""
    numbers = re.findall(r"-?[\d.]+", line.get("BASELINE", ""))
    return len(numbers) >= 4 and float(numbers[-2]) < float(numbers[0])


def _listed_lines(root: Element, page: Element) -> Iterator[tuple[Element, bool]]:
    """The `ReadingOrder` of version 4.3 may name blocks, lines, words or glyphs. True for all but a block's lines."""
    lines_of = {element.get("ID"): [(line, False) for line in element.iter("TextLine")] for element in page.iter()}
    lines_of |= {part.get("ID"): [(line, True)] for line in page.iter("TextLine") for part in line.iter()}
    references = root.iterfind("ReadingOrder//ElementRef")
    for name in dict.fromkeys(name for reference in references for name in reference.get("REF", "").split()):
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


def _text(line: Element, turns: int, is_right_to_left: bool) -> str:
    """As printed: a divided word keeps its hyphen, and SUBS_CONTENT is not used. Some tools write no SP."""
    between = " " if line.find("SP") is None else ""
    pieces = {"String": between + "{}", "SP": " "}
    text = "".join(pieces.get(part.tag, "").format(part.get("CONTENT", "")) for part in line).strip()
    if not text.isascii():
        words = [Line(word.get("CONTENT", ""), _outline(word), turns=turns) for word in line.findall("String")]
        if (spoken := in_spoken_order(words, is_right_to_left)) != words:
            text = " ".join(word.text for word in spoken)
    if (hyphen := line.find("HYP")) is not None:
        sign = hyphen.get("CONTENT", "").strip()
        sign = sign if sign and not sign.isdigit() else "-"  # Some tools give its code.
        text = text.removesuffix(sign) + sign
    return re.sub(f"-?{SOFT_HYPHEN}$", "-", text)


def _outline(line: Element) -> tuple[Point, ...]:
    if (polygon := line.find("Shape/Polygon")) is not None:
        return outline_of(re.findall(r"[^\s,()]+", polygon.get("POINTS", "")))
    if not {"HPOS", "VPOS", "WIDTH", "HEIGHT"} <= line.attrib.keys():
        return ()
    left, top, width, height = (float(line.attrib[name]) for name in ("HPOS", "VPOS", "WIDTH", "HEIGHT"))
    return outline_of((left, top, left + width, top + height))
