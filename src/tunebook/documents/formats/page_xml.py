"""PAGE XML, as Transkribus, eScriptorium, Aletheia and OCR-D write it. Tags come without their namespace."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from xml.etree.ElementTree import Element

from tunebook.documents.cuts import Point
from tunebook.documents.layout import UNORDERED, Layout, Line, outline_of, quarter_turns, size_of
from tunebook.documents.order import around, down_the_column, in_spoken_order

INHERITED = ("orientation", "readingOrientation", "readingDirection", "textLineOrder")
# The quarter turns, clockwise, after which the lines follow each other from the top.
LINE_ORDERS = {"left-to-right": 1, "bottom-to-top": 2, "right-to-left": 3}

Settings = dict[str, str]  # the `INHERITED` attributes that hold in a region


def read_page_xml(root: Element) -> Layout:
    """Raises `ValueError`."""
    page = root.find("Page")
    if page is None:
        raise ValueError("it has no Page")
    settings = dict(_settings(page, {}))
    by_id = {region.get("id"): region for region in settings if region is not page}
    names = [name for order in page.findall("ReadingOrder") for name in _region_names(order)]
    listed = dict.fromkeys(by_id[name] for name in names if name in by_id)
    lines = [line for region in listed for line in _lines(region, listed, settings)]
    before, after = around(lines, [[*_lines(region, listed, settings)] for region in _regions(page, listed)])
    size = size_of(page.get("imageWidth"), page.get("imageHeight"))
    note = UNORDERED if listed and any(line.text for line in after) else None
    others = tuple(image.get("filename", "") for image in page.iter("AlternativeImage"))
    return Layout("PAGE XML", page.get("imageFilename", ""), before + lines + after, size, note, others, True)


def _is_region(element: Element) -> bool:
    return element.tag.endswith("Region") or element.tag == "TableCell"  # The latter is Transkribus's own.


def _region_names(group: Element) -> Iterator[str]:
    for member in sorted(group, key=_place):
        if name := member.get("regionRef"):
            yield name
        yield from _region_names(member)


def _place(element: Element) -> tuple[float, ...]:
    """Among its siblings. Those that state none keep the file's order."""
    if (role := element.find("Roles/TableCellRole")) is not None:
        return int(role.get("rowIndex", 0)), int(role.get("columnIndex", 0))
    if element.tag == "TableCell":
        return int(element.get("row", 0)), int(element.get("col", 0))
    custom = re.search(r"readingOrder\s*\{[^}]*index:\s*(\d+)", element.get("custom", ""))
    return (float(element.get("index", custom[1] if custom else math.inf)),)


def _regions(parent: Element, listed: Collection[Element]) -> list[Element]:
    """Those that the reading order does not place itself."""
    return sorted((child for child in parent if _is_region(child) and child not in listed), key=_place)


def _lines(region: Element, listed: Collection[Element], settings: dict[Element, Settings]) -> Iterator[Line]:
    lines = _in_order(region, settings[region])
    # Some ground truth has text only for whole regions. Otherwise a region's text repeats that of its parts.
    is_whole = _own_text(region) and not any(map(_own_text, region.iterfind(".//*")))
    if is_whole or (region.tag == "TextRegion" and not lines and not any(map(_is_region, region))):
        lines = [_line(region, settings[region])]
    yield from lines
    for inner in _regions(region, listed):
        yield from _lines(inner, listed, settings)


def _settings(parent: Element, outer: Settings) -> Iterator[tuple[Element, Settings]]:
    """Of it and of each region in it. Tools write an orientation of 0 where they know none."""
    own = outer | {name: value for name in INHERITED if not re.fullmatch(r"-?0*\.?0*", value := parent.get(name, ""))}
    yield parent, own
    for region in filter(_is_region, parent):
        yield from _settings(region, own)


def _in_order(region: Element, settings: Settings) -> list[Line]:
    """By the lines' indices, else the region's text, else their places. The last two together outweigh an index."""
    elements = sorted(region.findall("TextLine"), key=_place)
    lines = [_line(element, settings) for element in elements]
    turns = LINE_ORDERS.get(settings.get("textLineOrder", ""), 0)
    # Text that is upside down without saying so shows only in its baselines.
    is_plain = turns or any(line.turns for line in lines) or not any(map(_runs_left, elements))
    by_place = down_the_column(lines, turns) if is_plain else lines
    by_text = _as_in_text(by_place, _own_text(region))
    if len({*map(_place, elements)}) > 1:
        return by_place if by_text == by_place else lines
    return by_text or by_place


def _as_in_text(lines: list[Line], text: str) -> list[Line] | None:
    """None unless the text is made of just these lines. Those without text keep their places."""
    wanted = [words for each in text.splitlines() if (words := tuple(each.split()))]
    unplaced = defaultdict(list)
    for line in reversed(lines):
        unplaced[tuple(line.text.split())].append(line)
    if not wanted or Counter(wanted) != {words: len(own) for words, own in unplaced.items() if words}:
        return None
    placed = (unplaced[words].pop() for words in wanted)
    return [next(placed) if line.text else line for line in lines]


def _runs_left(line: Element) -> bool:
    points = [
        each for baseline in line.findall("Baseline") for each in re.findall(r"-?[\d.]+", baseline.get("points", ""))
    ]
    return len(points) >= 4 and float(points[-2]) < float(points[0])


def _line(element: Element, settings: Settings) -> Line:
    turns = quarter_turns(sum(float(settings.get(name, 0)) for name in ("orientation", "readingOrientation")))
    is_right_to_left = element.get("readingDirection", settings.get("readingDirection")) == "right-to-left"
    text = _own_text(element) or _text_of_words(element, turns, is_right_to_left)
    return Line(text, _outline(element), element.get("id"), turns=turns)


def _own_text(element: Element) -> str:
    """Of several readings, the one with the lowest index is the main one."""
    main = min(element.findall("TextEquiv"), key=_place, default=None)
    return "" if main is None else (main.findtext("Unicode") or main.findtext("PlainText") or "").strip()


def _text_of_words(line: Element, turns: int, is_right_to_left: bool) -> str:
    words = [
        Line(_own_text(word) or "".join(map(_own_text, word.findall("Glyph"))), _outline(word), turns=turns)
        for word in sorted(line.findall("Word"), key=_place)
    ]
    return " ".join(word.text for word in in_spoken_order(words, is_right_to_left) if word.text)


def _outline(element: Element) -> tuple[Point, ...]:
    """Before the schema of 2013, each point was an element."""
    listed = [each for coords in element.findall("Coords") for each in re.findall(r"[^\s,]+", coords.get("points", ""))]
    return outline_of(listed or [point.get(axis, "") for point in element.findall("Coords/Point") for axis in "xy"])
