"""The edit distance of two tables' trees. Inserting or deleting a node costs 1, and rewriting a cell up to 1."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
from apted import APTED, Config

from tunebook.evaluation.edits import edit_shares

CELLS_AT_A_TIME = 128

Key = TypeVar("Key")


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

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


class Costs(Config):
    def __init__(self, predicted: Node, expected: Node) -> None:
        said, wanted = (_numbers([node.content for node in tree.walk()]) for tree in (predicted, expected))
        self._shares = edit_shares([*said], [*wanted]).tolist()
        self._said = {id(node): said[node.content] for node in predicted.walk()}
        self._wanted = {id(node): wanted[node.content] for node in expected.walk()}

    def rename(self, first: Node, second: Node) -> float:
        if first.tag != second.tag or first.spans != second.spans:
            return 1.0
        return float(self._shares[self._wanted[id(second)]][self._said[id(first)]])


def _numbers(keys: Sequence[Key]) -> dict[Key, int]:
    return {key: number for number, key in enumerate(dict.fromkeys(keys))}


def without_equal_ends(first: Node, second: Node) -> tuple[Node, Node]:
    """Two trees with the same distance: some cheapest edit leaves equal subtrees at either end alone."""
    left, right = list(first.children), list(second.children)
    for end in (0, -1):
        while left and right and left[end] == right[end]:
            del left[end], right[end]
    if len(left) == len(right) == 1 and left[0].tag == right[0].tag != "td":
        return without_equal_ends(left[0], right[0])
    return replace(first, children=tuple(left)), replace(second, children=tuple(right))


def exact_distance(predicted: Node, expected: Node) -> float:
    return float(APTED(predicted, expected, Costs(predicted, expected)).compute_edit_distance())


def aligned_distances(predicted: Sequence[Node], expected: Sequence[Node]) -> np.ndarray:
    """The cheapest edits that keep each cell in its row and each row in its section, as [expected, predicted].

    None is below the exact distance. Each expected node meets all predicted nodes of its depth at once.
    """
    contents = _numbers([node.content for tree in predicted for node in tree.walk()])
    shares = _shares_in_order([*contents], [node.content for tree in expected for node in tree.walk()])
    levels = [_Level(predicted, contents)]
    while levels[-1].nodes:
        levels.append(_Level([child for node in levels[-1].nodes for child in node.children], contents))

    def savings(node: Node, depth: int) -> np.ndarray:
        """Of editing each node of that depth into this one, over deleting the one and inserting the other."""
        level = levels[min(depth, len(levels) - 1)]
        same_kind = level.kind_of == level.kinds.get((node.tag, node.spans), -1)
        own = 2 - np.where(same_kind, next(shares)[level.content_of], 1)
        if not node.children:
            return own
        best = level.floors
        for child in node.children:
            above, best = best, best.copy()
            best[level.child_slots] = np.maximum(
                above[level.child_slots], above[level.child_slots - 1] + savings(child, depth + 1)
            )
            np.maximum.accumulate(best, out=best)
        return own + (best - level.floors)[level.last_slots]

    sizes = np.array([tree.size for tree in predicted])
    return np.array([sizes + tree.size - savings(tree, 0) for tree in expected])


def _shares_in_order(said: list[tuple[str, ...]], wanted: list[tuple[str, ...]]) -> Iterator[np.ndarray]:
    # rapidfuzz reads a string far faster than a tuple, so each distinct character or tag becomes one character.
    symbols = {symbol: chr(n) for n, symbol in enumerate({symbol for own in (*said, *wanted) for symbol in own})}
    predictions, references = (["".join(map(symbols.__getitem__, own)) for own in side] for side in (said, wanted))
    for start in range(0, len(references), CELLS_AT_A_TIME):
        yield from edit_shares(predictions, references[start : start + CELLS_AT_A_TIME])


class _Level:
    """The nodes of one depth. Their rows of the alignment lie end to end: a slot for no child, then one for each."""

    def __init__(self, nodes: Sequence[Node], contents: dict[tuple[str, ...], int]) -> None:
        self.nodes, self.kinds = nodes, _numbers([(node.tag, node.spans) for node in nodes])
        self.kind_of = np.array([self.kinds[node.tag, node.spans] for node in nodes], dtype=int)
        self.content_of = np.array([contents[node.content] for node in nodes], dtype=int)
        widths = np.array([1 + len(node.children) for node in nodes], dtype=int)
        self.last_slots = widths.cumsum() - 1
        self.child_slots = np.delete(np.arange(widths.sum()), self.last_slots + 1 - widths)
        # Each row starts above all that the rows before it can save, so one running maximum serves them all.
        most_saved = np.array([2.0 * node.size for node in nodes])
        self.floors = (most_saved.cumsum() - most_saved).repeat(widths)
