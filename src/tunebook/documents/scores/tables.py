"""TEDS, PubTabNet's tree-edit-distance similarity (Zhong et al., 2020), for the HTML and Markdown tables of a page."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, product

from apted import APTED, Config
from lxml import etree
from markdown_it import MarkdownIt
from rapidfuzz.distance import Levenshtein

# APTED's time grows with the product of the two trees' sizes. Beyond this product, rows are aligned instead.
MOST_NODE_PAIRS = 150_000
# Only a loop of unclosed tags nests deeper, and it would overflow the stack.
DEEPEST = 20

SECTIONS = ("thead", "tbody", "tfoot")
SYNONYMS = {"th": "td", "strong": "b", "em": "i"}
MARKDOWN = MarkdownIt("zero", {"html": True}).enable(["table", "emphasis", "escape", "entity", "html_inline"])


@dataclass(frozen=True)
class Node:
    """A cell is a leaf. Its content is its characters and the tags among them."""

    tag: str
    children: tuple["Node", ...] = ()
    spans: tuple[int, ...] = ()
    content: tuple[str, ...] = ()

    @cached_property
    def size(self) -> int:
        return 1 + sum(child.size for child in self.children)


@dataclass(frozen=True)
class Table:
    element: etree._Element
    from_markdown: bool

    @cached_property
    def text(self) -> str:
        return "".join("".join(self.element.itertext()).split())


def teds(prediction: str, reference: str) -> float | None:
    """From 0 to 1, or None if the reference has no table. The tables with the most similar text are paired first, a
    missing or extra table scores 0, and the page's score is the mean."""
    expected = _find_tables(reference)
    if not expected:
        return None
    predicted = _find_tables(prediction)
    count, total = max(len(predicted), len(expected)), 0.0
    pairs = sorted(product(predicted, expected), key=lambda p: Levenshtein.normalized_distance(p[0].text, p[1].text))
    paired: set[Table] = set()
    for pair in pairs:
        if paired.isdisjoint(pair):
            paired.update(pair)
            total += _similarity(*pair)
    return total / count


def _find_tables(page: str) -> list[Table]:
    tables = []
    for part, is_html in _split_at_html_tables(page):
        for source in [part] if is_html else _pipe_tables_as_html(part):
            # A "<" that opens no tag, as in "x<y", would swallow the end of its cell.
            source = re.sub(r"<(?!/?[A-Za-z][^<>]*>|!--)", "&lt;", source)
            parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True)
            element = etree.fromstring(source.encode(errors="replace"), parser).find(".//table")
            for inner in element.iter(*SYNONYMS):
                inner.tag = SYNONYMS[inner.tag]
            if element.find(".//td") is not None:
                tables.append(Table(element, from_markdown=not is_html))
    return tables


def _split_at_html_tables(page: str) -> Iterator[tuple[str, bool]]:
    """The page in parts, and whether each is an HTML table. A table that is cut off runs to the end."""
    start = depth = 0
    for tag in re.finditer(r"<(/?)table(?:\s[^<>]*)?>", page, re.IGNORECASE | re.ASCII):
        before, depth = depth, max(0, depth + (-1 if tag[1] else 1))
        if bool(before) != bool(depth):
            end = tag.end() if before else tag.start()
            yield page[start:end], bool(before)
            start = end
    yield page[start:], bool(depth)


def _pipe_tables_as_html(text: str) -> list[str]:
    # Without this, a caption or a closing code fence right under a table would be its last row.
    text = "\n".join(line.strip() if "|" in line else "" for line in text.split("\n"))
    # LaTeX keeps its backslashes, as it does in HTML.
    text = re.sub(r"\\(?![*_|])", r"\\\\", text)
    return re.findall(r"<table>.*?</table>", MARKDOWN.render(text), re.DOTALL)


def _similarity(*tables: Table) -> float:
    """What only one of the two notations can express does not count."""
    markdown = any(table.from_markdown for table in tables)
    if markdown or any(next(table.element.iter(*SECTIONS), None) is None for table in tables):
        for table in tables:
            etree.strip_tags(table.element, *SECTIONS)
    first, second = (_tree(table.element, fold_spaces=markdown) for table in tables)
    # As in PubTabNet, the divisor leaves out the root and includes the tags inside cells.
    elements = max(len(table.element.findall(".//*")) for table in tables)
    return max(0.0, 1 - _distance(first, second) / elements)


def _tree(element: etree._Element, fold_spaces: bool, depth: int = 0) -> Node:
    if element.tag != "td":
        return Node(element.tag, tuple(_tree(child, fold_spaces, depth + 1) for child in element if depth < DEEPEST))
    content: list[str] = []
    for event, inner in etree.iterwalk(element, events=("start", "end")):
        tag, text = (f"<{inner.tag}>", inner.text) if event == "start" else (f"</{inner.tag}>", inner.tail)
        if inner is not element:
            content.append(tag)
        if text and (inner is not element or event == "start"):
            content += " ".join(text.split()) if fold_spaces else text
    spans = (re.match(r"\s*([0-9]{1,9})", element.get(name, "")) for name in ("colspan", "rowspan"))
    return Node("td", spans=tuple(int(span[1]) if span else 1 for span in spans), content=tuple(content))


class Costs(Config):
    """Inserting or deleting a node costs 1."""

    def rename(self, first: Node, second: Node) -> float:
        if first.tag != second.tag or first.spans != second.spans:
            return 1.0
        return Levenshtein.normalized_distance(first.content, second.content)


def _distance(first: Node, second: Node) -> float:
    # Some cheapest edit leaves equal subtrees at either end alone, so dropping them is exact.
    left, right = list(first.children), list(second.children)
    for end in (0, -1):
        while left and right and left[end] == right[end]:
            del left[end], right[end]
    if len(left) == len(right) == 1 and left[0].tag == right[0].tag != "td":
        return _distance(left[0], right[0])
    first, second = replace(first, children=tuple(left)), replace(second, children=tuple(right))
    if first.size * second.size > MOST_NODE_PAIRS:
        return _aligned_distance(first, second)
    return APTED(first, second, Costs()).compute_edit_distance()


def _aligned_distance(first: Node, second: Node) -> float:
    """The cheapest edit that keeps each cell in its row, and each row in its section. Never below the true distance."""
    rename = Costs().rename

    def align(one: Node, other: Node) -> float:
        costs: list[float] = [0, *accumulate(child.size for child in other.children)]
        for old in one.children:
            above, costs = costs, [costs[0] + old.size]
            for n, new in enumerate(other.children):
                change = remembered(old, new) if old.children or new.children else rename(old, new)
                costs.append(min(above[n] + change, above[n + 1] + old.size, costs[n] + new.size))
        return rename(one, other) + costs[-1]

    remembered = cache(align)  # a loop repeats its rows
    return align(first, second)
