"""Questions as teams have them."""

import json

import pytest

from tests.helpers import read_json, read_lines, steps, write_lines
from tunebook import InputError
from tunebook.data import open_training
from tunebook.recipes.luke_squad.config import Config
from tunebook.recipes.luke_squad.inputs.reader import question_reader

OSLO = {"question": "Where?", "context": "It is in Oslo."}


def read(path, **settings):
    config = Config(data_path=path, **settings)
    records = open_training(config, question_reader(config, "offsets"))[0]
    return [(records[index].answers, next(iter(records[index].answer_starts), None)) for index in range(len(records))]


@pytest.mark.parametrize(
    "fields",
    [
        {"answer": "Oslo"},
        {"answer": " OSLO"},
        {"answers": ["Oslo", ""]},
        {"answer": {"text": "Oslo", "start": 9}},
        {"answer_text": "Oslo", "answer_start": "9"},
        {"answers": [{"text": "Oslo", "answer_start": -1}], "is_impossible": "False"},
        {"answers": '{"text": ["Oslo"], "answer_start": [9]}'},
        {"answers": "{'text': array(['Oslo'], dtype=object), 'answer_start': array([9], dtype=int32)}"},
    ],
)
def test_forms_of_an_answer(tmp_path, fields):
    assert read(write_lines(tmp_path / "rows.jsonl", [OSLO | fields])) == [(["Oslo"], 9)]


@pytest.mark.parametrize(
    ("before", "counted"),
    [
        ("In ", 5),
        ("Oslo, not ", 9),  # the nearer of two
        ("a\r\n" * 30, 60),
        ("a\n" * 30, 90),
        ("北京" * 10 + " ", 61),  # in bytes
        ("🙂" * 20 + " ", 41),  # as JavaScript counts
    ],
)
def test_an_answer_moves_to_where_its_offset_meant(tmp_path, before, counted):
    row = {"question": "Where?", "context": before + "Oslo", "answer": "Oslo", "answer_start": counted}
    assert read(write_lines(tmp_path / "rows.jsonl", [row])) == [(["Oslo"], len(before))]


def test_an_answer_without_an_offset_takes_its_first_place_as_a_word(luke, base, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("Frage;Context;Answer\nHow many?;In 1932, 3 für 3.;3\nWhich?;See [1].;[1]\n", encoding="cp1252")
    assert read(path, columns=("Frage=question",), encoding="cp1252") == [(["3"], 9), (["[1]"], 4)]
    flags = ["check", "--load", base, "--data-path", path, "--encoding", "cp1252"]
    assert "Its other fields are frage" in luke.refuses(flags)
    assert "1 row(s) have an answer without an offset, which occurs more" in luke(flags, "--columns", "frage=question")


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"answers": [{"text": "", "answer_start": -1}], "is_impossible": True}, None),
        ({"answers": {"text": [""], "answer_start": [0]}}, None),
        ({"is_impossible": 1}, None),
        ({"answer": "Oslo", "is_impossible": "true"}, "yet has answers"),
        ({"answer": "", "is_impossible": "no"}, "yet is_impossible is false"),
        ({"answer": "Rome"}, "not in its context"),
        ({"answer": "Oslo", "answer_start": 40}, "It is at 9"),
    ],
)
def test_unanswerable_and_bad_rows(tmp_path, fields, problem):
    path = write_lines(tmp_path / "rows.jsonl", [OSLO | fields])
    if problem:
        with pytest.raises(InputError, match=problem):
            read(path)
    else:
        assert read(path) == [([], None)]


def test_every_level_of_a_nested_file_is_read_or_listed(luke, base, tmp_path):
    def article(city, **fields):
        asked = {"id": 4, "question": "Where?", "level": 1, "answers": [{"text": city, "answer_start": 3, "by": "x"}]}
        return {"paragraphs": [{"id": 1, "passage": f"In {city}.", "page": 2, "qas": [asked]}], **fields}

    path = tmp_path / "all.json"
    articles = [article("Oslo", url="u"), article("Rome"), article("Bern", split="test")]
    path.write_text(json.dumps({"version": "1", "licence": "CC0", "data": articles}))
    flags = ["--load", base, "--data-path", path, "--columns", "passage=context", "--ignore-fields", "level"]
    assert read(path, columns=("passage=context",)) == [(["Oslo"], 3), (["Rome"], 3)]
    printed = luke("predict", flags, "--load", "tiny", "--save", tmp_path / "out")
    assert "rows: answers.by (3), licence (3), page (3), paragraph_id (3), url (1)." in printed
    assert list(read_json(tmp_path / "out/predictions.json")) == ["4", "4#2", "4#3"]


def test_each_source_has_its_loss_and_its_scores(luke, base, tmp_path):
    short = write_lines(tmp_path / "short.jsonl", [OSLO | {"id": 1, "answer": "Oslo"}] * 2)
    long = write_lines(tmp_path / "long.jsonl", [OSLO | {"id": 1, "context": "far " * 30 + "Rome", "answer": "Rome"}])
    flags = ["--load", base, "--dropout", 0, "--no-eval-first", "--seq-length", 40, "--max-question-length", 8]
    luke(flags, "--data-path", short, long, "--eval-data-path", short, long, "--save", tmp_path / "both")
    for path in (short, long):
        luke(flags, "--data-path", path, "--save", tmp_path / path.stem)
        assert steps(tmp_path / "both", f"loss/{path.stem}")[0] == pytest.approx(steps(tmp_path / path.stem)[0])
    assert [row["source"] for row in read_lines(tmp_path / "both/predictions.jsonl")] == ["short", "short", "long"]

    (tmp_path / "said.json").write_text(json.dumps({"1": "Oslo", "1#2": "Bern", "1#3": "Rome"}))
    luke("eval", "--predictions", tmp_path / "said.json", "--eval-data-path", short, long, "--save", tmp_path / "eval")
    scores = read_json(tmp_path / "eval/eval.json")
    assert [scores[name] for name in ("short/f1", "long/f1", "f1")] == pytest.approx([50, 100, 200 / 3])


def test_the_split_keeps_a_passage_on_one_side(voyages):
    config = Config(data_path=voyages, val_ratio=0.3)
    sides = open_training(config, question_reader(config, "offsets"))
    passages = [{records[index].context for index in range(len(records))} for records in sides]
    assert [*map(len, sides)] == [8, 4] and not passages[0] & passages[1]


def test_check_warns_of_long_answers_and_takes_the_inputs_of_predict(luke, base, tmp_path):
    english = write_lines(tmp_path / "en.jsonl", [OSLO | {"answer": "Oslo"}])
    chinese = write_lines(tmp_path / "zh.jsonl", [OSLO | {"context": "在北京大学", "answer": "北京大学"}])
    printed = luke("check", "--load", base, "--data-path", english, chinese, "--max-answer-length", 11)
    assert (
        "warning: zh: 1 of 1 answers" in printed
        and "fit in --max-answer-length 12" in printed
        and "en: 1 of" not in printed
    )

    unlabelled = ["check", "--load", base, "--data-path", write_lines(tmp_path / "new.jsonl", [OSLO])]
    assert "it has no answers" in luke.refuses(unlabelled) and "1 usable" in luke(unlabelled, "--unlabelled")
    assert "1 usable" in luke("check", "--load", base, "--question", "Where?", "--context", "In Oslo.")
