"""The choice of a token, the ban on repetition, and guesses, without a model."""

import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings, strategies
from transformers import NoRepeatNGramLogitsProcessor

from tests.documents import write_plain_pdf
from tests.helpers import noise
from tunebook import PageConfig, SamplingSettings
from tunebook.data import DocumentPage
from tunebook.data.formats.pdf_tiff import text_layer
from tunebook.vlm import PageReader
from tunebook.vlm.generation.ban import Ban
from tunebook.vlm.generation.choice import Choices, next_spots
from tunebook.vlm.generation.drafts import Drafter
from tunebook.vlm.generation.rows import Decoding, rows_for
from tunebook.vlm.planning.workload import text_sample

TD, END_TD = 1, 2


def test_draws_follow_the_tempered_nucleus():
    decoding = Decoding(stop_tokens=[], max_new_tokens=1, sampling=SamplingSettings(temperature=0.5, top_p=0.9))
    choices = Choices(next_spots(rows_for([text_sample(2)] * 4000, decoding)), decoding)
    counts = Counter(choices.choose(torch.tensor([0.1, 0.5, 0.0, 0.3, 0.1]).log().expand(4000, -1)).tolist())
    assert counts.keys() == {1, 3} and counts[1] / 4000 == pytest.approx(0.25 / 0.34, abs=0.025)


def banned(ban, tokens, vocabulary=5):
    recent = torch.tensor([([-1] * ban.window + tokens)[-ban.window :]])
    return {*ban.penalties(recent, vocabulary)[0].isinf().nonzero()[:, 0].tolist()}


@settings(max_examples=60)
@given(strategies.lists(strategies.integers(0, 2), max_size=30), strategies.integers(1, 4), strategies.integers(4, 20))
def test_the_ban_is_transformers_within_its_window(tokens, size, window):
    scores = NoRepeatNGramLogitsProcessor(size)(torch.tensor([tokens[-window:]], dtype=torch.long), torch.zeros(1, 5))
    expected = {*scores[0].isinf().nonzero()[:, 0].tolist()}
    assert banned(Ban(size, window), tokens) == expected
    assert banned(Ban(size, window, frozenset([TD])), tokens) == expected - {TD}


def retry_ban(loop):
    reader = PageReader(lambda tokens: "".join(chr(48 + token) for token in tokens), PageConfig())
    return reader._ban_for_retry(frozenset([TD, END_TD]), loop)


def test_a_second_try_may_write_a_table_of_empty_cells():
    table = [token for row in range(10, 40) for token in (3, TD, row, END_TD, *[TD, END_TD] * 60, 4)]
    ban = retry_ban([5, 6, 7] * 200)
    assert not any(token in banned(ban, table[:place], 50) for place, token in enumerate(table[:400]))


@pytest.mark.parametrize("unit", [[5], [TD, END_TD], [*range(10, 160)]], ids=["token", "cells", "long"])
def test_a_second_try_cannot_repeat_the_loop(unit):
    loop = unit * max(6, 600 // len(unit))
    ban = retry_ban(loop)
    assert unit[0] in banned(ban, loop, 200) and retry_ban([*range(300)]) is None


def passes_and_tokens(hint, output):
    """That a row would take."""
    drafter, written, passes, tokens = Drafter(hint), 1, 0, 0
    while written < len(output):
        guessed, _ = drafter.guess(output[:written], 0.4)
        right = next((n for n, token in enumerate(guessed) if [token] != output[written + n :][:1]), len(guessed))
        written, passes, tokens = written + 1 + right, passes + 1, tokens + 1 + len(guessed)
    return passes, tokens


def test_guesses_follow_a_hint_and_back_off_from_a_wrong_one():
    draw = random.Random(0)
    output, other = ([draw.randrange(30) for _ in range(1000)] for _ in range(2))
    assert passes_and_tokens(output, output)[0] < 100
    assert passes_and_tokens(other, output)[1] < 1030 and passes_and_tokens([], output)[1] < 1030
    assert passes_and_tokens([], output[:7] * 100)[0] < 80


def test_a_pdfs_text_layer_is_running_text_and_other_files_have_none(tmp_path):
    text = "BT /F 9 Tf 9 80 Td (Two lines of hy-) Tj 0 -12 Td (phens) Tj 0 -12 Td (end) Tj ET"
    objects = [f"<</Length {len(text)}>>stream\n{text}\nendstream", "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"]
    pdf = write_plain_pdf(tmp_path / "a.pdf", page="/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>", objects=objects)
    assert text_layer(pdf) == text_layer(DocumentPage(pdf.read_bytes(), 1)) == "Two lines of hyphens end"
    others = [write_plain_pdf(tmp_path / "b.pdf"), b"%PDF-1.4 torn", noise(tmp_path / "a.png", 9, 9), tmp_path / "gone"]
    assert [*map(text_layer, others)] == [""] * 4
