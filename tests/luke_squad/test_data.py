import json
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import tunebook
from tests.helpers import read_json, read_lines, write_lines
from tunebook.core.files import digest
from tunebook.data import Rows, open_inputs
from tunebook.recipes.luke_squad.config import Config
from tunebook.recipes.luke_squad.data import Windows, open_windows
from tunebook.recipes.luke_squad.evaluate import answer_questions
from tunebook.recipes.luke_squad.inputs.entities import Matcher, read_candidates
from tunebook.recipes.luke_squad.inputs.reader import question_reader
from tunebook.recipes.luke_squad.model.pretrained import describe_pretrained
from tunebook.recipes.luke_squad.scores.decode import decode_window
from tunebook.sources.models import find_source


@pytest.fixture(scope="module")
def pretrained(base, roberta_tokenizer):
    """The tiny model's entities with RoBERTa's real tokenizer."""
    tiny = describe_pretrained(Config(), find_source(str(base)))
    return replace(tiny, tokenizer=AutoTokenizer.from_pretrained(roberta_tokenizer))


def windows_of(rows, pretrained, training=True, **settings):
    config, given = Config(**settings), Rows.from_values(Path("rows"), enumerate(rows, start=1), digest(rows))
    return Windows(
        open_inputs(config, question_reader(config, "offsets"), given), pretrained, config, training=training
    )


def question(context, answer, **fields):
    return {
        "question": "Where?",
        "context": context,
        "answers": [{"text": answer, "answer_start": context.index(answer)}],
        **fields,
    }


def decode_gold(dataset, config):
    """Feeds each window's targets through decoding, as a perfect model would."""
    results = []
    for window in (dataset.load(index, 0) for index in range(len(dataset))):
        logits = torch.zeros(2, window.tokens)
        logits[0, window.answer[0]] = logits[1, window.answer[1]] = 10
        results.append(
            decode_window(window, dataset.records[window.question].context, logits, config.max_answer_length, 1)
        )
    by_question = [[*own] for _, own in groupby(results, lambda result: result.question)]
    return answer_questions(by_question, dataset, config, scored=True)


@pytest.mark.parametrize("length", [512, pytest.param(128, marks=pytest.mark.scale)])
def test_gold_positions_come_back(pretrained, real_data, length):
    config = Config(seq_length=length, max_answer_length=100, entities=False)
    dataset = open_windows(real_data / "squad/train-v1.1-first44.json", pretrained, config, training=False)
    evaluation = decode_gold(dataset, config)
    misses = [row for row in evaluation.predictions if row["prediction"] != row["reference"][0].strip()]
    assert evaluation.scores["exact_match"] >= 99 and evaluation.scores["samples"] == 11877
    assert len(misses) <= 11877 / 100
    # The rest begin or end inside a token, or are longer than half of a window's share of the passage.
    for row in misses:
        gold = row["reference"][0].strip().rstrip('.,;:)"')
        assert gold in row["prediction"] or len(pretrained.tokenizer.tokenize(gold)) > (length - 68) // 2


def test_chinese_comes_back_as_exact_substrings(pretrained, real_data):
    config = Config(max_answer_length=200, max_question_length=128, entities=False)
    dataset = open_windows(real_data / "squad/xquad.zh.json", pretrained, config, training=False)
    rows = decode_gold(dataset, config).predictions
    for index, row in enumerate(rows):
        assert row["prediction"] == dataset.records[index].context[row["start"] : row["end"]]
    assert sum(row["prediction"] == row["reference"][0].strip() for row in rows) >= 0.99 * len(rows)


words = st.lists(
    st.sampled_from(["café", "cafe\u0301", "👩‍🔬", "🙂", "北京", "naïve", "</s>", "x", "Ångström"]),
    min_size=1,
    max_size=40,
)


@given(words=words, gap=st.sampled_from([" ", "  ", "\n", " \t"]), data=st.data())
def test_any_word_comes_back_exactly(pretrained, words, gap, data):
    chosen = data.draw(st.integers(0, len(words) - 1))
    start = sum(len(word + gap) for word in words[:chosen])
    row = {
        "question": "Which?",
        "context": gap.join(words),
        "answers": [{"text": words[chosen], "answer_start": start}],
    }
    settings = {"seq_length": 40, "max_question_length": 4}
    dataset = windows_of([row], pretrained, **settings)
    found = decode_gold(dataset, Config(**settings)).predictions[0]
    assert (found["prediction"], found["start"]) == (words[chosen], start)
    assert (dataset.load(0, 0).input_ids == pretrained.tokenizer.sep_token_id).sum() == 3


def test_windows_advance_by_the_stride(pretrained):
    row = question("word " * 700 + "Oslo", "Oslo")
    dataset = windows_of([row], pretrained)
    assert [int(dataset.load(n, 0).offsets[0, 0]) for n in range(len(dataset))] == [0, 5 * 128, 5 * 256]
    assert [dataset.load(n, 0).answer[0] > 0 for n in range(3)] == [False, False, True]
    assert len(windows_of([row], pretrained, negative=False)) == 1
    assert np.array_equal(
        dataset.load(0, 0).input_ids, pretrained.tokenizer("Where?", row["context"], truncation=True)["input_ids"]
    )


def mentions(dataset, pretrained):
    window, titles = dataset.load(0, 0), {number: title for title, number in pretrained.entity_vocabulary.items()}
    return [
        (pretrained.tokenizer.decode(window.input_ids[first:end]).strip(), titles[entity])
        for first, end, entity in window.entities
    ]


def test_the_three_sources_of_entities(pretrained, tmp_path):
    row = question("From Cape Town, not Osloer or oslo, to the Tiger City.", "Cape Town", title="A_b%27c") | {
        "question": "Is it Oslo?"
    }
    assert mentions(windows_of([row], pretrained), pretrained) == [("Oslo", "Oslo"), ("Cape Town", "Cape Town")]

    (tmp_path / "table.json").write_text(
        json.dumps({"A b'c": {"tiger": "Mumbai", "tiger city": "Oslo", "from": "Unknown"}})
    )
    linked = windows_of([row], replace(pretrained, candidates=read_candidates(tmp_path / "table.json", None)))
    assert mentions(linked, pretrained) == [("Tiger City", "Oslo")]

    given_spans = row | {"question_entities": [], "context_entities": [{"start": 5, "end": 9, "title": "Cape_Town"}]}
    assert mentions(windows_of([given_spans], pretrained), pretrained) == [("Cape", "Cape Town")]
    assert mentions(windows_of([given_spans], pretrained, entities=False), pretrained) == []


def test_the_longest_whole_word_match_wins():
    matcher = Matcher({title: title for title in ("New", "New York", "New York City Hall", "York", "U.S.", "北京")})
    text = "New York City, Newer York, the U.S. 在北京市"
    assert [text[found.start : found.end] for found in matcher.find(text)] == ["New York", "York", "U.S.", "北京"]


def test_flat_rows_equal_the_official_form_and_are_cached(luke, voyages, tmp_path):
    paragraphs = read_json(voyages)["data"][0]["paragraphs"]
    rows = [
        asked
        | {"context": paragraph["context"], "answers": {key: [value] for key, value in asked["answers"][0].items()}}
        for paragraph in paragraphs
        for asked in paragraph["qas"]
    ]
    flags = ["eval", "--load", "tiny", "--eval-data-path"]
    luke(flags, voyages, "--save", tmp_path / "official")
    assert "cached" not in luke(flags, write_lines(tmp_path / "flat.jsonl", rows), "--save", tmp_path / "flat")
    assert "cached" in luke(flags, tmp_path / "flat.jsonl", "--save", tmp_path / "flat")
    assert "cached" not in luke(flags, tmp_path / "flat.jsonl", "--doc-stride", 9, "--save", tmp_path / "flat")
    assert read_json(tmp_path / "flat/nbest.json") == read_json(tmp_path / "official/nbest.json")


def test_bad_rows_and_warnings(luke, job, tmp_path):
    shifted = question("In Paris.", "Paris", id="q7") | {"context": "They met, long ago, in Paris."}
    data = write_lines(tmp_path / "rows.jsonl", [question("In Paris.", "Paris"), shifted])
    printed = luke.refuses(job, "--data-path", data, "--save", tmp_path / "run")
    assert "line 2: the answer 'Paris' is not at its answer_start 3" in printed and "q7" in printed
    assert "⟦Paris⟧" in luke.refuses("check", job, "--data-path", data)
    assert "no entities were found" in luke(
        job, "--data-path", data, "--on-bad-row", "skip", "--save", tmp_path / "run"
    )


OFFICIAL_NAMES = {"exact": "exact_match", "total": "samples", "missing_predictions": "missing"}


@pytest.mark.parametrize("number", range(5))
def test_the_scorer_gives_the_official_figures(luke, real_data, tmp_path, number):
    folder = real_data / "squad"
    case = read_json(folder / "oracle/scores.json")[number]
    luke(
        "eval",
        "--predictions",
        folder / case.pop("predictions"),
        "--eval-data-path",
        folder / case.pop("gold"),
        "--save",
        tmp_path,
    )
    scores = read_json(tmp_path / "eval.json")
    for name, expected in (item for figures in case.values() for item in figures.items()):
        part, _, figure = name.partition("Ans_") if "Ans_" in name else ("", "", name)
        # With no unanswerable questions, the answerable part is the whole.
        prefix = f"{part.lower()}_answer_" if part and "no_answer_f1" in scores else ""
        assert scores[prefix + OFFICIAL_NAMES.get(figure, figure)] == pytest.approx(expected, abs=5e-4), name


def test_the_report_marks_the_span_and_escapes_the_passage(luke, job, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [question("<script>alert(1)</script> in Oslo, they said.", "Oslo")])
    luke(job, "--data-path", data, "--eval-data-path", data, "--lr", 0, "--save", tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert '<span class="right">Oslo</span>' in page and "&lt;" in page and "<script" not in page


def test_the_passage_can_come_from_a_file(luke, tmp_path):
    passage = "The ship sailed from Tromsø.\nIt reached Lisbon. " * 8
    (tmp_path / "log.txt").write_bytes(passage.replace("\n", "\r\n").encode("utf-16"))
    ask = ["predict", "--load", "tiny", "--question", "Where?", "--save", tmp_path / "out", "--context"]
    luke(ask, passage)
    [expected] = read_lines(tmp_path / "out/predictions.jsonl")
    luke(ask, tmp_path / "log.txt")
    assert read_lines(tmp_path / "out/predictions.jsonl") == [expected]
    assert "No such file" in luke.refuses(ask, "gone.txt") and "not a text file" in luke.refuses(ask, "a.pdf")

    model = tunebook.load("tiny", recipe="luke_squad", device="cpu")
    answers = model.predict(["Where?", "Who?"], tmp_path / "log.txt")
    assert passage[answers[0]["start"] : answers[0]["end"]] == expected["prediction"] and len(answers) == 2
    with pytest.raises(tunebook.InputError, match="looks like a file's name"):
        model.predict("Where?", "log.txt")
