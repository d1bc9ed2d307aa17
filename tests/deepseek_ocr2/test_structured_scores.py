"""TEDS for tables, and the counts of JSON fields."""

import json
import random
from pathlib import Path

import pytest
from apted import APTED
from rapidfuzz.distance import Levenshtein

from tunebook.documents.scores import tables, tree_distance
from tunebook.documents.scores.json_fields import count_fields
from tunebook.documents.scores.tables import teds
from tunebook.documents.scores.tree_distance import Node, aligned_distances, exact_distance, without_equal_ends

PUBLISHED = json.loads(Path(__file__).with_name("pubtabnet_examples.json").read_text())["examples"]


def html(*rows):
    return "<table>" + "".join("<tr>" + "".join(f"<td>{c}</td>" for c in row) + "</tr>" for row in rows) + "</table>"


PRICES, PEOPLE = html(["Item", "Price"], ["Tea", "3"]), html(["Name", "Town"], ["Ada", "London"])
PIPES = "| Item | Price |\n|---|--:|\n| Tea | 3 |"
HEADED = (
    "<table><thead><tr><th>Item</th><th>Price</th></tr></thead><tbody><tr><td>Tea</td><td>3</td></tr></tbody></table>"
)


@pytest.mark.parametrize("limit", [tables.MOST_NODE_PAIRS, 0], ids=["apted", "aligned"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_pubtabnets_published_scores(name, limit, monkeypatch):
    monkeypatch.setattr(tables, "MOST_NODE_PAIRS", limit)
    example = PUBLISHED[name]
    assert teds(example["prediction"], example["reference"]) == pytest.approx(example["teds"], abs=1e-12)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (PIPES, PRICES),
        (PIPES, HEADED),
        (PRICES, HEADED),
        (PIPES, HEADED.replace("<td>", "\n  <td align=left>\n ")),
        (
            f"<center>Prices</center>\n{PIPES}\nTable 1",
            f"If a<b, then:\n\n{PRICES.replace('table', 'TABLE')}\n\nThe end",
        ),
        (f"```markdown\n{PIPES}\n```", f"```html\n{PRICES}\n```"),
        (
            "| **a** | b<br>c |\n|-|-|\n| x<y | 1 \\| 2 & 3 |",
            html(["<b>a</b>", "b<br/>c"], ["x&lt;y", "1 | 2 &amp; 3"]),
        ),
        ("| \\(\\{a\\}\\) | x<y |\n|-|-|", html(["\\(\\{a\\}\\)", "x<y"])),
    ],
)
def test_notation_does_not_count(one, other):
    assert teds(one, other) == teds(other, one) == 1


def test_header_cells_and_their_place_count():
    assert teds(HEADED.replace("Item", "Itex"), HEADED) == pytest.approx(1 - 0.25 / 8)
    assert teds(PIPES.replace("Item", "Itex"), HEADED) == pytest.approx(1 - 0.25 / 6)
    assert teds(HEADED.replace("thead", "tbody"), HEADED) == pytest.approx(1 - 1 / 8)


def test_the_tables_of_a_page_are_paired_by_their_likeness():
    page = f"One\n\n{PIPES}\n\nTwo\n\n{PEOPLE}"
    assert teds(PEOPLE + PRICES, page) == 1
    assert teds(PEOPLE, page) == teds(page, PEOPLE) == teds(PEOPLE * 2, PEOPLE) == 0.5
    assert teds("", page) == teds("a | b", page) == 0
    assert teds(page, "a | b") is teds(page, "Use <table> for that.") is teds(page, "") is None


def test_a_nested_table_is_part_of_its_cell():
    assert teds(html([PRICES, "a"]), html([PRICES, "b"])) == pytest.approx(1 - 1 / 10)


@pytest.mark.parametrize(
    ("span", "score"), [("x", 1), ("", 1), ("-2", 1), ("²", 1), ("2px", 5 / 6), ("9" * 5000, 5 / 6)], ids=range(6)
)
def test_bad_spans(span, score):
    assert teds(PRICES.replace("<td>", f'<td colspan="{span}">', 1), PRICES) == pytest.approx(score)


def test_cut_off_and_malformed_tables():
    assert teds(PRICES.removesuffix("<td>3</td></tr></table>"), PRICES) == pytest.approx(5 / 6)
    broken = [text[:n] for text in (HEADED, PIPES) for n in range(len(text))]
    broken += ["<table><td>a</td>" + unit * 2000 for unit in ("<table>", "<div>", "<td><b>", "</table>", "<![x")]
    broken += [html(["\0\ud800", "<?x?><!-- y --><a:b>"]), "| <table> |\n|-|\n| </table><table> |"]
    for text in broken:
        assert 0 <= teds(text, HEADED) <= 1
        assert teds(text, text) in (1, None)


def test_dropping_equal_ends_is_exact_and_aligning_never_flatters():
    draw = random.Random(0)

    def tree(tag, *below):
        if not below:
            return Node(tag, content=tuple(draw.choice(["a", "a", "ab"])))
        return Node(tag, tuple(tree(*below) for _ in range(draw.randint(1, 2))))

    def aligned(one, other):
        def rest(left, right):
            if not (left and right):
                return sum(node.size for node in left + right)
            both = aligned(left[0], right[0]) + rest(left[1:], right[1:])
            return min(both, left[0].size + rest(left[1:], right), right[0].size + rest(left, right[1:]))

        return Levenshtein.normalized_distance(one.content, other.content) + rest(one.children, other.children)

    for _ in range(100):
        first, second = (tree("table", "tbody", "tr", "td") for _ in range(2))
        exact = exact_distance(first, second)
        assert exact_distance(*without_equal_ends(first, second)) == pytest.approx(exact)
        assert aligned_distances([second, first], [second])[0].tolist() == pytest.approx([0, aligned(first, second)])
        assert aligned(first, second) >= exact - 1e-9


def test_a_loop_does_not_reach_apted(monkeypatch):
    def only_small(first, second, costs):
        assert first.size < 20
        return APTED(first, second, costs)

    monkeypatch.setattr(tree_distance, "APTED", only_small)
    rows = [[f"{row}{column}" for column in "abcdefghij"] for row in range(30)]
    # 25 rows have their cells rewritten, and 375 rows of 11 nodes are deleted.
    loop = [["?"] * 10] * 400
    assert teds(html(*rows[:5], *loop), html(*rows)) == pytest.approx(1 - (250 + 375 * 11) / (405 * 11))


RECEIPT = '{"menu": [{"name": "tea", "count": "1"}, {"name": "cake", "count": "1"}], "total": {"price": "7"}}'


@pytest.mark.parametrize(
    ("prediction", "counts"),
    [
        (RECEIPT, (5, 5, 5)),
        (f"```json\n{RECEIPT}\n```", (5, 5, 5)),
        (f"Here it is:\n```\n{RECEIPT}\n```\nDone.", (5, 5, 5)),
        ('{"total": {"price": 7}, "menu": {"name": ["cake", " tea "]}}', (3, 3, 5)),
        ('{"menu": {"count": ["1", "1", "1"]}}', (2, 3, 5)),
        ('{"price": "7", "menu": {"name": "Tea"}}', (0, 2, 5)),
        ('{"a": null, "b": " ", "c": [], "d": {}, "e": 0, "f": false}', (0, 2, 5)),
        ('{"note": "```"}', (0, 1, 5)),
        (RECEIPT[:-1], (0, 5, 5)),
        ('{"total": {"price": 8, "price": 7, "price": 7}}', (1, 3, 5)),
        ("7", (0, 0, 5)),
        ("", (0, 0, 5)),
    ],
)
def test_field_counts(prediction, counts):
    assert count_fields(prediction, RECEIPT) == counts


def test_only_objects_are_references():
    for reference in ("", "Total 7", "7", '"a"', "null", "[1, 2]", '[{"a": 1}, 2]'):
        assert count_fields(RECEIPT, reference) is None
    assert count_fields('{"a": 1}', '[{"a": 1}, {"a": 2}]') == (1, 1, 2)
    assert count_fields('{"a": 1}', "{}") == (0, 1, 0)


def test_deep_nesting():
    deep, too_deep = ('{"a":' * depth + "1" + "}" * depth for depth in (500, 200_000))
    assert count_fields(deep, deep) == (1, 1, 1)
    assert count_fields(too_deep, RECEIPT) == count_fields("[" * 200_000, RECEIPT) == (0, 1, 5)
