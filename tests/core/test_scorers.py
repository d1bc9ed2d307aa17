"""The built-in scorers, against figures that were worked out by hand or published."""

import json
import random

import pytest

from tests.helpers import read_lines
from tunebook import BadRow, InputError, RewardConfig
from tunebook.documents import Documents, Normalisation, ReadingOptions
from tunebook.scorers import Answer, boxes_in, mismatch
from tunebook.scorers.built_in import built_in
from tunebook.scorers.checks import read_checks
from tunebook.settings.rewards import BUILT_IN

SCORERS = built_in(Normalisation())
PIPES = "| Item | Price |\n|---|---|\n| Tea | **4.50** |\n| Cake | 3.00 |"
SPANS = (
    "<table><tr><th rowspan=2>Model</th><th colspan=2>Score</th></tr><tr><th>A</th><th>B</th></tr>"
    "<tr><td>small<br>one</td><td>1.5</td><td>2.5</td></tr></table>"
)
PAGE = f"# A “fair”  price\n\nFirst *things*\nfirst. $a^{{2}} + b^2$\n\n{PIPES}\n\n{SPANS}\n\nPage 7"


@pytest.mark.parametrize(
    ("name", "output", "reference", "expected"),
    [
        ("exact", "Oslo", "Oslo", 1),
        ("exact", "oslo", "Oslo", 0),
        ("edit", "kitten", "sitting", 4 / 7),
        ("anls", "Coca  cola", "coca-cola", 8 / 9),
        ("anls", "abxy", "abcd", 0),
        ("token_f1", "The cat, the hat.", "a cat hat", 4 / 7),
        ("token_f1", "北京市", "北京", 0.8),
        ("teds", PIPES, PIPES, 1),
        ("teds", PIPES, "no table", None),
        ("fields", '{"b": 2, "a": "x"}', '{"a": "y", "b": 2}', 0.5),
        ("fields", "no JSON", '{"a": null}', 0),
        ("fields", "{}", "no JSON", None),
        ("iou", "[0, 0, 10, 10]", "[[0,0,10,20]]", 0.5),
        ("iou", "[0, 0, 10, 10]", "left", None),
    ],
)
def test_values(name, output, reference, expected):
    output, reference = (Answer(text, boxes=boxes_in(text)) for text in (output, reference))
    assert SCORERS[name](output, {"reference": reference}) == pytest.approx(expected)
    assert SCORERS.keys() == {*BUILT_IN}


def test_pairs_compare_as_suits_the_reference():
    receipt = {"company": "Tea House of the Northern Quarter", "address": "12 Long Road, Springfield", "total": "4.50"}
    assert mismatch(json.dumps(dict(reversed(receipt.items())), indent=1), json.dumps(receipt)) == 0
    assert mismatch(json.dumps(receipt | {"total": "4.60"}), json.dumps(receipt)) == pytest.approx(1 / 3)
    assert mismatch(PIPES.replace(" | ", "|"), PIPES) == 0 < mismatch(PIPES, f"Title\n{PIPES}")
    box = '[{"bbox_2d": [0, 0, 100, 100], "label": "cat"}]'
    assert mismatch(box.replace("100]", "99]"), box) == 0 < mismatch(box.replace("cat", "dog"), box)
    assert mismatch("[1, 2, 30, 41]", "[1, 2, 30, 40]") > 0


@pytest.mark.parametrize(
    ("kind", "check", "passes"),
    [
        ("present", {"text": 'A "fair" price First things first.'}, True),
        ("present", {"text": "first things"}, False),
        ("present", {"text": "first things", "case_sensitive": False}, True),
        ("present", {"text": "Frst thngs first", "max_diffs": 2}, True),
        ("present", {"text": "Frst thngs frst", "max_diffs": 2}, False),
        ("absent", {"text": "Page 7"}, False),
        ("absent", {"text": "Page 7", "first_n": 30}, True),
        ("absent", {"text": "Page 7", "last_n": 10}, False),
        ("order", {"before": "price", "after": "Cake"}, True),
        ("order", {"before": "Cake", "after": "things"}, False),
        ("order", {"before": "missing", "after": "Cake"}, False),
        ("math", {"math": "a^2+b^{2}"}, True),
        ("math", {"math": "a^3+b^2"}, False),
        ("table", {"cell": "4.50", "left": "Tea", "down": "3.00", "top_heading": "Price"}, True),
        ("table", {"cell": "4.50", "left": "Cake"}, False),
        ("table", {"cell": "Page 7"}, False),
        ("table", {"cell": "2.5", "up": "B", "top_heading": "Score", "left_heading": "small one"}, True),
        ("table", {"cell": "A", "left": "Model", "right": "B"}, True),
        ("table", {"cell": "1.5", "top_heading": "Model"}, False),
    ],
)
def test_checks(kind, check, passes):
    assert SCORERS["checks"](PAGE, {"checks": json.dumps([{"type": kind, **check}])}) == passes


def test_a_text_is_found_after_so_many_edits():
    draw = random.Random(0)
    for _ in range(100):
        page = "".join(draw.choices("abcdefghijklmnop", k=300))
        wanted = [*page[(start := draw.randrange(260)) : start + 40]]
        for _ in range(3):
            wanted[(place := draw.randrange(38)) : place + draw.randrange(2)] = "x" * draw.randrange(2)
        assert SCORERS["checks"](page, {"checks": [{"type": "present", "text": "".join(wanted), "max_diffs": 3}]}) == 1


@pytest.mark.parametrize(
    ("checks", "message"),
    [
        ("Total", "a list of objects"),
        ([{"type": "baseline"}], "the type baseline"),
        ([{"type": "order", "before": "a"}], "the after of its order check"),
        ([{"type": "present", "text": "a", "cell": "b"}], "takes no cell"),
        ([{"type": "absent", "text": "ab", "max_diffs": 2}], "less than the length"),
    ],
)
def test_a_check_that_cannot_be_applied_is_a_bad_row(checks, message):
    with pytest.raises(BadRow, match=message):
        read_checks(checks)


def test_olmocrs_tests_become_a_row_for_each_page(real_data):
    path = real_data / "ocr/pdf_pages/tests.jsonl"
    rows = Documents(ReadingOptions(needs_text=True)).open(path)
    checks = [check for index in range(len(rows)) for check in read_checks(rows[index]["checks"])]
    assert sorted(check["id"] for check in checks) == sorted(test["id"] for test in read_lines(path))
    assert all((path.parent / rows[index]["image"]).is_file() for index in range(len(rows)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metric": ("bleu",)}, "bleu is no scorer"),
        ({"metric": ("a.py:edit",)}, "another score is called edit"),
        ({"metric": ("a.py:f", "b.py:f")}, "another score is called f"),
        ({"reward": ("edit",)}, "go together"),
        ({"objective": "grpo", "reward": ("edit", "edit=2")}, "twice"),
        ({"objective": "grpo", "reward": ("edit",), "draws": 1}, "at least 2"),
    ],
)
def test_flags_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        RewardConfig(**settings)
