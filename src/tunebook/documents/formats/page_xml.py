"""PAGE XML, as Transkribus, eScriptorium, Aletheia and OCR-D write it. Tags come without their namespace."""

import math
import re
from collections.abc import Collection, Iterator
from xml.etree.ElementTree import Element

from tunebook.documents.cuts import Point
from tunebook.documents.layout import UNORDERED, Layout, Line, outline_of, size_of


def read_page_xml(root: Element) -> Layout:
    """Raises `ValueError`."""
    page = root.find("Page")
    if page is None:
        raise ValueError("it has no Page")
    by_id = {element.get("id"): element for element in page.iter() if _is_region(element)}
    names = [name for order in page.findall("ReadingOrder") for name in _region_names(order)]
    listed = dict.fromkeys(by_id[name] for name in names if name in by_id)
    lines = [line for region in listed for line in _lines(region, listed)]
    rest = [line for region in _regions(page, listed) for line in _lines(region, listed)]
    size = size_of(page.get("imageWidth"), page.get("imageHeight"))
    note = UNORDERED if listed and any(line.text for line in rest) else None
    return Layout("PAGE XML", page.get("imageFilename", ""), lines + rest, size, note)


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


def _lines(region: Element, listed: Collection[Element]) -> Iterator[Line]:
    lines = [*map(_line, sorted(region.findall("TextLine"), key=_place))]
    # Some ground truth has text only for whole regions. Otherwise a region's text repeats that of its parts.
    is_whole = _text(region) and not any(map(_text, region.iterfind(".//*")))
    if is_whole or (region.tag == "TextRegion" and not lines and not any(map(_is_region, region))):
        lines = [_line(region)]
    yield from lines
    for inner in _regions(region, listed):
        yield from _lines(inner, listed)


def _line(element: Element) -> Line:
    return Line(_text(element), _outline(element), element.get("id"))


def _text(element: Element) -> str:
    """Of several readings, the one with the lowest index is the main one."""
    main = min(element.findall("TextEquiv"), key=_place, default=None)
    own = "" if main is None else (main.findtext("Unicode") or main.findtext("PlainText") or "").strip()
    words = filter(None, map(_text, sorted(element.findall("Word"), key=_place)))
    return own or " ".join(words) or "".join(map(_text, element.findall("Glyph")))


def _outline(element: Element) -> tuple[Point, ...]:
    """Before the schema of 2013, each point was an element."""
    listed = [each for coords in element.findall("Coords") for each in re.findall(r"[^\s,]+", coords.get("points", ""))]
    return outline_of(listed or [point.get(axis, "") for point in element.findall("Coords/Point") for axis in "xy"])
