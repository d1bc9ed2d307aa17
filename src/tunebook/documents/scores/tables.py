"""TEDS, PubTabNet's tree-edit-distance similarity (Zhong et al., 2020), for the HTML and Markdown tables of a page."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

import numpy as np
from lxml import etree
from markdown_it import MarkdownIt

from tunebook.core.errors import BadRow
from tunebook.documents.scores.loops import LOOP_REPEATS
from tunebook.documents.scores.tree_distance import Node, aligned_distances, exact_distance, without_equal_ends
from tunebook.evaluation.edits import LONGEST_PREDICTION, require_scorable_text

# The cells, rows and other elements in all tables of a reference. A prediction may have twice as many.
MOST_ELEMENTS = 6000
# APTED's time grows with the product of the two trees' sizes. Beyond this product, rows are aligned instead.
MOST_NODE_PAIRS = 150_000
MOST_NODE_PAIRS_IN_PAGE = 3 * MOST_NODE_PAIRS
# Only a loop of unclosed tags nests deeper, and it would overflow the stack.
DEEPEST = 20

SECTIONS = ("thead", "tbody", "tfoot")
SYNONYMS = {"th": "td", "strong": "b", "em": "i"}
MARKDOWN = MarkdownIt("zero", {"html": True}).enable(["table", "emphasis", "escape", "entity", "html_inline"])
RULE = re.compile(r"[\s|:-]+")  # the line under a Markdown table's header

Notation = tuple[bool, bool]  # whether it is Markdown, and whether it has sections


@dataclass(frozen=True)
class Table:
    element: etree._Element
    from_markdown: bool
    _trees: dict[Notation, Node] = field(default_factory=dict)

    @cached_property
    def notation(self) -> Notation:
        return self.from_markdown, not self.from_markdown and next(self.element.iter(*SECTIONS), None) is not None

    @cached_property
    def tags_in_cells(self) -> int:
        return len(self.element.findall(".//*")) + 1 - _tree(self.element, fold_spaces=False).size

    def tree(self, other: Notation) -> Node:
        """Without what only one of the two notations can express."""
        if (shared := (self.notation[0] or other[0], self.notation[1] and other[1])) not in self._trees:
            element = deepcopy(self.element)
            if not shared[1]:
                etree.strip_tags(element, *SECTIONS)
            self._trees[shared] = _tree(element, fold_spaces=shared[0])
        return self._trees[shared]


def require_scorable_tables(reference: str) -> None:
    # Parsing every row would slow the start. A tag has three characters, and a cell may bring a row and two sections.
    if len(reference) // 3 + 4 * _count_pipe_cells(reference) > MOST_ELEMENTS:
        _expected_tables(reference)


def is_table(page: str) -> bool:
    """Whether it has nothing but tables, which is all that `teds` looks at."""
    outside = (line for part, is_html in _split_at_html_tables(page) if not is_html for line in part.splitlines())
    return all(line.lstrip().startswith("|") for line in outside if line.strip())


def teds(prediction: str, reference: str) -> float | None:
    """From 0 to 1, or None if the reference has no table. The tables are paired for the highest sum, a missing or
    extra table scores 0, and the page's score is the mean. A prediction past the limits scores 0."""
    from scipy.optimize import linear_sum_assignment

    if not (expected := _expected_tables(reference)):
        return None
    if len(prediction) > LONGEST_PREDICTION or not (predicted := find_tables(prediction, 2 * MOST_ELEMENTS)):
        return 0.0
    pairs = [(0, 0)]
    if len(predicted) + len(expected) > 2:
        pairs = [*zip(*linear_sum_assignment(_aligned_similarities(predicted, expected), maximize=True), strict=True)]
    limit = min(MOST_NODE_PAIRS, MOST_NODE_PAIRS_IN_PAGE // len(expected))
    total = sum(_similarity(predicted[said], expected[wanted], limit) for wanted, said in pairs)
    return total / max(len(predicted), len(expected))


def _expected_tables(reference: str) -> list[Table]:
    require_scorable_text(reference)
    if (tables := find_tables(reference, MOST_ELEMENTS)) is None:
        raise BadRow(
            f"the tables of its reference have more than {MOST_ELEMENTS:,} cells, rows and tags, which is the most "
            "that can be scored. Split it into several rows"
        )
    return tables


def find_tables(page: str, most_elements: int) -> list[Table] | None:
    """None if they have more elements than that."""
    tables = []
    for part, is_html in _split_at_html_tables(page):
        if not is_html and _count_pipe_cells(part) > most_elements:
            return None
        for source in [part] if is_html else _pipe_tables_as_html(part):
            # A "<" that opens no tag, as in "x<y", would swallow the end of its cell.
            source = re.sub(r"<(?!/?[A-Za-z][^<>]*>|!--)", "&lt;", source)
            parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True)
            element = etree.fromstring(source.encode(errors="replace"), parser).find(".//table")
            for inner in element.iter(*SYNONYMS):
                inner.tag = SYNONYMS[inner.tag]
            if element.find(".//td") is not None:
                tables.append(Table(element, from_markdown=not is_html))
                if (most_elements := most_elements - len(element.findall(".//*"))) < 0:
                    return None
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


def _count_pipe_cells(text: str) -> int:
    """Before parsing, which fills every short row up to the header's width."""
    cells = width = 0
    for line in text.split("\n"):
        if "|" not in line:
            width = 0
        elif RULE.fullmatch(line):
            width = max(width, len(re.findall("-+", line)))
        cells += width
    return cells


def _pipe_tables_as_html(text: str) -> list[str]:
    if "|" not in text:
        return []
    # Without this, a caption or a closing code fence right under a table would be its last row.
    text = "\n".join(line.strip() if "|" in line else "" for line in text.split("\n"))
    # LaTeX keeps its backslashes, as it does in HTML.
    text = re.sub(r"\\(?![*_|])", r"\\\\", text)
    return re.findall(r"<table>.*?</table>", MARKDOWN.render(text), re.DOTALL)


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
    return Node("td", spans=spans_of(element), content=tuple(content))


def spans_of(cell: etree._Element) -> tuple[int, ...]:
    spans = (re.match(r"\s*([0-9]{1,9})", cell.get(name, "")) for name in ("colspan", "rowspan"))
    return tuple(int(span[1]) if span else 1 for span in spans)


def _score(distance: np.ndarray | float, said: np.ndarray | int, wanted: int, tags_in_cells: int) -> np.ndarray:
    """As in PubTabNet, the divisor is the larger tree's size without its root, and includes the tags inside cells.

    Here those are always the reference's. A cell costs at most 1, so a prediction's own tags would dilute its errors.
    """
    return np.maximum(0, 1 - distance / (np.maximum(said, wanted) - 1 + tags_in_cells))


def _aligned_similarities(predicted: list[Table], expected: list[Table]) -> np.ndarray:
    """As [expected, predicted]."""
    scores = np.zeros((len(expected), len(predicted)))
    for (said_as, columns), (wanted_as, rows) in product(_by_notation(predicted), _by_notation(expected)):
        said, wanted = [predicted[n].tree(wanted_as) for n in columns], [expected[n].tree(said_as) for n in rows]
        sizes = np.array([tree.size for tree in said])
        for row, tree, distances in zip(rows, wanted, aligned_distances(said, wanted), strict=True):
            scores[row, columns] = _score(distances, sizes, tree.size, expected[row].tags_in_cells)
    return scores


def _by_notation(tables: list[Table]) -> list[tuple[Notation, list[int]]]:
    places = defaultdict(list)
    for place, table in enumerate(tables):
        places[table.notation].append(place)
    return [*places.items()]


def _similarity(predicted: Table, expected: Table, most_node_pairs: int) -> float:
    said, wanted = predicted.tree(expected.notation), expected.tree(predicted.notation)
    versions = {said}
    # A loop's rows stand in for those that the model never wrote, and would be paid for their shape.
    if len(_rows(said)) > len(_rows(wanted)):
        versions.add(_without_loops(said, wanted))
    return min(
        float(_score(_distance(tree, wanted, most_node_pairs), tree.size, wanted.size, expected.tags_in_cells))
        for tree in versions
    )


def _rows(tree: Node) -> list[Node]:
    return [node for node in tree.walk() if node.tag == "tr"]


def _without_loops(tree: Node, reference: Node) -> Node:
    """Of a row that comes again and again, as many stay as the reference has of its commonest."""
    kept = max(Counter(_rows(reference)).values(), default=1)
    known = {symbol for node in reference.walk() for symbol in node.content}
    # Rows that differ only in junk count as one, or junk would hide a loop.
    gists = {row: tuple(tuple(filter(known.__contains__, c.content)) for c in row.children) for row in _rows(tree)}
    counts, seen = Counter(gists[row] for row in _rows(tree)), Counter[object]()

    def stays(node: Node) -> bool:
        if node.tag != "tr" or counts[gists[node]] < LOOP_REPEATS:
            return True
        seen[gists[node]] += 1
        return seen[gists[node]] <= kept

    def pruned(node: Node) -> Node:
        return replace(node, children=tuple(pruned(child) for child in node.children if stays(child)))

    return pruned(tree)


def _distance(predicted: Node, expected: Node, most_node_pairs: int) -> float:
    predicted, expected = without_equal_ends(predicted, expected)
    if predicted.size * expected.size > most_node_pairs:
        return float(aligned_distances([predicted], [expected])[0, 0])
    return exact_distance(predicted, expected)
