"""Making a prediction longer and no better never improves a score."""

import json
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rapidfuzz.distance import LCSseq, Levenshtein

from tunebook.documents import Normalisation, compare_page, loops, page_measures
from tunebook.documents.scores.tables import teds
from tunebook.evaluation.boxes import mean_iou
from tunebook.evaluation.edits import edit_share
from tunebook.recipes.luke_squad.scores.squad import score_answer

QUICK = settings(max_examples=100, derandomize=True, database=None, deadline=None)
TEXTS = st.text("ab1 ", max_size=8)
# No reference has any of these.
JUNK = st.builds(str.__mul__, st.sampled_from(["#", "#?", "é"]), st.sampled_from([1, 2, 70]))
TAGS = st.builds(str.__mul__, st.sampled_from(["<br/>", "<u></u>", "<u>#</u>"]), st.sampled_from([1, 3, 300]))
PLACES = st.integers(0, 1000)


def inserted(text, junk, place, at=""):
    """At one of the matches of a pattern."""
    places = [match.start() for match in re.finditer(at, text)]
    cut = places[place % len(places)]
    return text[:cut] + junk + text[cut:]


def goodness(prediction, reference):
    """All page scores of a data set with one more page, since some divide a sum by a sum."""
    pages = [(prediction, reference), ('{"k": 1}', '{"k": 1}')]
    rows = [compare_page(*page, Normalisation()) | {"loops": loops(*page), "reached_cap": False} for page in pages]
    return {name: each.score() * (-1 if each.lower_is_better else 1) for name, each in page_measures(rows).items()}


def assert_no_gain(longer, shorter, reference, among=None):
    before, after = goodness(shorter, reference), goodness(longer, reference)
    assert not {name: (before[name], after[name]) for name in among or before if after[name] > before[name] + 1e-9}


@QUICK
@given(TEXTS, TEXTS, JUNK, PLACES)
@example("b1 ##", "ab1 1", "#", 0)
def test_page_scores(prediction, reference, junk, place):
    prediction = prediction.strip()  # Junk beyond its outer white space would make that count, rightly or not.
    assert_no_gain(inserted(prediction, junk, place), prediction, reference)


@QUICK
@given(TEXTS, TEXTS, TEXTS, st.integers(1, 40))
@example("", "ab", "ba", 40)
def test_a_loop_of_the_references_own_characters(prediction, reference, unit, repeats):
    longer = prediction + unit * repeats
    no_fewer_edits = Levenshtein.distance(longer, reference) >= Levenshtein.distance(prediction, reference)
    if no_fewer_edits and LCSseq.similarity(longer, reference) == LCSseq.similarity(prediction, reference):
        assert edit_share(longer, reference) >= edit_share(prediction, reference)
    usual = Levenshtein.normalized_distance(longer, reference)
    assert edit_share(longer, reference) >= usual - 1e-12
    if len(longer) <= len(reference) or LCSseq.similarity(longer, reference) == len(reference):
        assert edit_share(longer, reference) == pytest.approx(usual)


def html(rows, sections=False):
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tbody>{body}</tbody></table>" if sections else f"<table>{body}</table>"


CELLS = st.sampled_from(["", "a", "ab", "b1", "1ab", "<b>a</b>", "b1ba"])
ROWS = st.lists(st.lists(CELLS, min_size=1, max_size=3), min_size=1, max_size=3)
PAGES = st.lists(st.builds(html, ROWS, st.booleans()), min_size=1, max_size=2).map("\n".join)


@QUICK
@given(PAGES, PAGES, JUNK | TAGS, PLACES)
@example(html([["x", "x"]] * 2), html([["a", "b"]] * 2), "<br/>" * 300, 0)
@example(html([["a", "a"]] * 7), html([["a", str(n)] for n in range(6)]), "#", 9)
def test_junk_in_a_cell(prediction, reference, junk, place):
    longer = inserted(prediction, junk, place, at="</td>|(?<=<td>)")
    assert teds(longer, reference) <= teds(prediction, reference) + 1e-9


@QUICK
@given(ROWS, st.sampled_from(["<td>#</td>", "<tr><td>#</td></tr>", "<div>", html([["#"]])]), st.integers(1, 30), PLACES)
def test_junk_around_the_cells_of_a_table_with_the_right_shape(rows, unit, repeats, place):
    """Where a row or cell is missing or out of place, a further one mends the shape, and is then no junk."""
    letters = iter("cdefghijk")
    rows = [[next(letters) * len(cell) for cell in row] for row in rows]
    reference, prediction = html(rows), html([[cell[1:] + "#" for cell in row] for row in rows])
    at = {"<td": "<td>|</tr>", "<tr": "<tr>|</table>"}.get(unit[:3], "^|$" if "table" in unit else "</table>")
    assert teds(inserted(prediction, unit * repeats, place, at), reference) <= teds(prediction, reference) + 1e-9


@pytest.mark.parametrize("repeats", [12, 40])
def test_a_row_that_loops_is_not_paid_for_the_rows_that_are_missing(repeats):
    rows = [[f"{row}{column}" for column in "abc"] for row in range(12)]
    for loop in ([rows[1]] * repeats, rows[:2] * (repeats // 2)):
        assert teds(html(rows[:2] + loop), html(rows)) <= teds(html(rows[:2]), html(rows))
    blank = [["", ""]] * repeats
    assert teds(html([*blank, ["", ""]]), html(blank)) == pytest.approx(repeats / (repeats + 1))


VALUES = st.recursive(
    st.sampled_from(["a", "b", 1, None]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=5,
)
OBJECTS = st.dictionaries(st.sampled_from("xyz"), VALUES, min_size=1).map(json.dumps)


@QUICK
@given(OBJECTS, OBJECTS, st.booleans(), JUNK | st.sampled_from([', "x": null', ', "w": 2', "```{}```\n"]), PLACES)
@example('{"x": "b"}', '{"x": "a"}', False, "#", 0)
@example('{"x": "b"}', '{"x": "a"}', False, ', "x": null', 9)
@example('{"x": "b"}', '{"x": "a"}', True, "```{}```\n", 0)
def test_json_fields(prediction, reference, fenced, junk, place):
    prediction = f"```json\n{prediction}\n```" if fenced else prediction
    assert_no_gain(inserted(prediction, junk, place), prediction, reference, among=["field_f1"])


BOXES = st.lists(st.tuples(*[st.integers(0, 3)] * 2, *[st.integers(4, 7)] * 2), min_size=1, max_size=4)


@QUICK
@given(BOXES, BOXES, PLACES, st.integers(1, 5))
@example([(0, 0, 5, 5)], [(0, 0, 5, 5), (0, 0, 5, 6)], 0, 1)
def test_boxes(found, expected, place, repeats):
    repeated = [box for box in [found[place % len(found)]] if expected.count(box) < 2]
    for more in (repeated, [(50, 50, 60, 60)], [(0, 0, float("inf"), float("inf"))]):
        assert 0 <= mean_iou(found + more * repeats, expected) <= mean_iou(found, expected) + 1e-9
    assert mean_iou(expected[::-1], expected) == 1


@QUICK
@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=2), st.booleans(), st.sampled_from([None, "zh"]), PLACES)
def test_squad(prediction, answers, version_2, language, place):
    before = score_answer(prediction, answers, version_2=version_2, language=language)
    for longer in (inserted(prediction, "é", place), prediction + " é" * 70):
        after = score_answer(longer, answers, version_2=version_2, language=language)
        assert after[0] <= before[0] and after[1] <= before[1]
