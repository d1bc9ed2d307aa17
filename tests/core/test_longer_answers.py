"""The recipes' own measures do not prefer an answer that is longer and no better."""

from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.core.test_longer_predictions import BOXES, JUNK, PLACES, QUICK, TEXTS, inserted
from tests.helpers import Recipe, noise, write_lines
from tunebook.data import Fields
from tunebook.documents import Normalisation
from tunebook.recipes.deepseek_ocr2.verbs import pairs as ocr
from tunebook.recipes.glm4v_moe.evaluate import _is_match
from tunebook.recipes.glm4v_moe.inputs.boxes import BEGIN, END, answer_iou
from tunebook.recipes.glm4v_moe.verbs import pairs as glm
from tunebook.vlm import Output, Page, read_conversation


@QUICK
@given(TEXTS.map(str.strip), TEXTS.filter(str.strip), JUNK, PLACES, st.booleans(), st.booleans())
@example("ab", "ab1 ab1", "#", 2, True, False)
@example("b1 ##", "ab1 1", "#", 0, True, True)
def test_exact_match_and_the_rankings_of_pairs(prediction, reference, junk, place, stopped, still_stops):
    outputs = Output(prediction, stopped), Output(inserted(prediction, junk, place), stopped and still_stops)
    conversation = read_conversation(Fields({"query": "Q", "response": reference}, Path()))
    for badness in (
        lambda output: ocr.badness(Page([], "", reference), output, normalise=Normalisation()),
        lambda output: glm.badness(conversation, output, fold_case=False),
        lambda output: not _is_match({"prediction": output.text, "reference": reference}, False),
    ):
        assert badness(outputs[1]) >= badness(outputs[0])


@QUICK
@given(BOXES, BOXES, st.sampled_from(["", END]))
def test_boxes_that_loop(found, expected, end):
    prediction, reference = (f"{BEGIN}{[*map(list, boxes)]}{END}" for boxes in (found, expected))
    if len(set(expected)) == len(expected):
        looping = prediction + BEGIN + f"{list(found[0])}," * 50 + end
        assert answer_iou(looping, reference) <= answer_iou(prediction, reference) / 10


def test_a_loop_is_no_tool_call():
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
    conversation = read_conversation(Fields({"messages": [{"role": "user", "content": "Q"}, call]}, Path()))
    outputs = [("No.", True), ("No." * 99, False), ("<tool_call>add</tool_call>" * 99, False), ("<tool_call>a", False)]
    assert [glm.badness(conversation, Output(*each), fold_case=False) for each in outputs] == [1, 2, 2, 0]


@pytest.mark.parametrize(
    ("name", "reference"),
    [("deepseek_ocr2", "|a" * 80 + "|\n" + "|-" * 80 + "|\n" + "|a\n" * 80), ("glm4v_moe", str([[0, 0, 1, 1]] * 2001))],
    ids=["cells", "boxes"],
)
def test_a_reference_past_a_limit_is_a_bad_row(name, reference, tmp_path):
    row = {"query": "Q", "response": reference, "images": [noise(tmp_path / "a.png", 28, 28).name]}
    flags = ["--load", "tiny", "--eval-data-path", write_lines(tmp_path / "a.jsonl", [row]), "--save", tmp_path / "out"]
    assert "can be scored" in Recipe(name).refuses("eval", flags)
