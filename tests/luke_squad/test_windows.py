"""What training is taught, and what is refused instead of being cut."""

import time

import pytest

from tests.helpers import edit_json, read_json, write_lines
from tunebook import InputError
from tunebook.recipes.luke_squad.config import Config
from tunebook.recipes.luke_squad.data import open_windows
from tunebook.recipes.luke_squad.model.pretrained import describe_pretrained
from tunebook.sources import find_source

CONTRACT = "The buyer is Alder Ltd. " + "Nothing more is agreed here. " * 30 + "The seller is Birch Inc."
PARTIES = {"question": "Who?", "context": CONTRACT}
OSLO = {"question": "Where?", "context": "It is in Oslo.", "answer": "Oslo"}


@pytest.fixture(scope="module")
def pretrained(base):
    return describe_pretrained(Config(), find_source(str(base)))


@pytest.fixture
def taught(pretrained, tmp_path):
    """For each window, its answer's text."""

    def read(rows, training=True, **settings):
        path = write_lines(tmp_path / "rows.jsonl", rows)
        dataset = open_windows(path, pretrained, Config(**settings), training=training)
        windows = [dataset.load(index, 0) for index in range(len(dataset))]
        texts = [pretrained.tokenizer.decode(each.input_ids[each.answer[0] : each.answer[1] + 1]) for each in windows]
        return [text.strip().removeprefix("<s>") for text in texts]

    return read


def test_a_window_that_holds_any_labelled_answer_points_at_it(taught):
    both = taught([PARTIES | {"answers": ["Birch Inc", "Alder Ltd"]}], seq_length=128)
    assert both == ["Alder Ltd", *[""] * (len(both) - 2), "Birch Inc"] and len(both) > 8
    row_each = [PARTIES | {"answer": "Birch Inc"}, OSLO, PARTIES | {"answer": "Alder Ltd"}]
    assert taught(row_each, seq_length=128) == [*both, "Oslo", *both]
    assert taught([PARTIES | {"answers": ["Birch Inc", "Alder Ltd"]}], negative=False) == [both[0], both[-1]]


def test_a_long_passage_gives_windows_without_an_answer_at_the_ratio(taught):
    rows = [PARTIES | {"answer": "Birch Inc"}, PARTIES | {"question": "When?", "answer": ""}]
    assert taught(rows, seq_length=128, negative=False, negative_ratio=2) == ["", "", "Birch Inc", "", ""]
    assert taught(rows[:1], negative=False, negative_ratio=2) == ["Birch Inc"]  # A short one is left to --negative.


def test_the_presets_state_a_ratio_which_an_earlier_run_does_not_take_on(luke, job, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [PARTIES | {"answer": "Birch Inc"}])
    flags = ["--config", "base", *job, "--data-path", data, "--seq-length", 128, "--train-iters", 2]
    flags += ["--save", tmp_path / "run"]
    assert "2 windows without an answer are trained on" in luke("check", flags)
    luke(flags, "--negative-ratio", "None", "--stop-at-step", 1)
    edit_json(tmp_path / "run/args.json", lambda args: args["settings"].pop("negative_ratio"))
    printed = luke(flags)
    assert "resuming after step 1" in printed and "training on 1 samples" in printed


@pytest.mark.parametrize("answer", ["None", "-", "N/A", " n/a ", "<null>", "No answer.", "\u2014", "No"])
def test_a_placeholder_is_no_span(taught, answer):
    row = {
        "question": "Any cap?",
        "context": "None of them - N/A, null, \u2014 - has pets: no answer.",
        "answer": answer,
    }
    for training in (True, False)[: 1 if answer == "No" else 2]:
        with pytest.raises(InputError, match="has no answer, leave the answer empty"):
            taught([row], training)


def test_an_offset_makes_such_a_word_an_answer(taught):
    assert taught([{"question": "How many?", "context": "None of them.", "answer": "None", "answer_start": 0}]) == [
        "None"
    ]


def test_a_question_is_cut_only_when_asked(taught, pretrained, tmp_path):
    path = write_lines(
        tmp_path / "long.jsonl", [OSLO | {"question": "?" * 300}, OSLO | {"question": " " * 25000 + "?"}]
    )
    dataset = open_windows(path, pretrained, Config(), training=True)
    assert [dataset.load(index, 0).passage_at for index in range(2)] == [303, 5]
    with pytest.raises(InputError, match=r"its question has 400 tokens.*--max-question-length"):
        taught([OSLO | {"question": "?" * 400}], training=False)
    assert taught([OSLO | {"question": "?" * 400}], max_question_length=64) == ["Oslo"]


@pytest.mark.parametrize(("length", "remedy"), [(100, {"doc_stride": 21}), (200, {"seq_length": 336})])
def test_an_answer_in_no_window_is_a_bad_row_that_names_what_fits(taught, length, remedy):
    rows = [{"question": "????", "context": "0" * 35 + "1" * length + "0" * 400, "answer": "1" * length}, OSLO]
    [(name, value)] = remedy.items()
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')} {value}"):
        taught(rows, seq_length=128)
    assert "1" * length in taught(rows, **{"seq_length": 128} | remedy)
    assert taught(rows, seq_length=128, on_bad_row="skip") == ["Oslo"]


@pytest.mark.parametrize(("field", "size"), [("context", 10**7), ("question", 10**6), ("answer", 10**6)])
def test_a_huge_row_is_refused_before_it_is_tokenised(taught, field, size):
    began = time.process_time()
    with pytest.raises(InputError, match=f"its {field} has {size:,} characters, more than the limit"):
        taught([OSLO | {field: "Oslo " * (size // 5)}], max_question_length=64)
    assert time.process_time() - began < 3


@pytest.mark.parametrize(("short_rows", "limit"), [(1, 48), (100, None)])
def test_a_run_can_predict_its_longest_answer(luke, job, tmp_path, short_rows, limit):
    answer = "北京大学" * 4  # 48 bytes, and as many tokens
    rows = [{"question": "哪里", "context": f"在{answer}。", "answer": answer}, *[OSLO] * short_rows]
    flags = ["--data-path", write_lines(tmp_path / "a.jsonl", rows), "--train-iters", 1, "--save", tmp_path / "run"]
    assert "cannot be predicted" not in luke(job, flags)
    assert read_json(tmp_path / "run/export/args.json")["settings"]["max_answer_length"] == limit
