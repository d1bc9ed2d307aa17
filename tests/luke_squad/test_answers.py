"""What a model answers is the model's own, however it is asked."""

import io
import json
import math
import shutil
from itertools import combinations

import numpy as np
import pytest
import torch

import tunebook
from tests.helpers import predictions, read_json, read_lines, tensors, write_lines
from tunebook.evaluation.diff import diff
from tunebook.recipes.luke_squad.data import Window
from tunebook.recipes.luke_squad.model import abstention
from tunebook.recipes.luke_squad.scores.decode import Span, WindowResult, best_places, decode_window
from tunebook.recipes.luke_squad.scores.threshold import threshold_scores

ROWS = [
    {"question": f"Where did ship {number} go?", "context": f"It sailed from {port} to Oslo.", "answer": answer}
    for number, (port, answer) in enumerate([("Lisbon", "Oslo"), ("Sydney", ""), ("Mumbai", "Oslo"), ("Hamburg", "")])
]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def run(luke, job, rows, tmp_path_factory):
    """It has seen only answerable questions, and has entities that no title matches."""
    folder = tmp_path_factory.mktemp("run")
    (table := folder / "table.json").write_text(json.dumps({"Voyages": {"sailed": "Oslo"}}))
    flags = ["--train-iters", 1, "--no-eval-first", "--eval-data-path", rows, "--mention-candidates", table]
    luke(job, flags, "--save", folder / "run")
    table.unlink()
    return folder / "run"


@pytest.fixture(scope="module")
def model(run):
    return tunebook.load(run, device="cpu")


def answers_of(luke, model, data, folder):
    """From `eval`, from `predict` without the labels, and from Python."""
    asked = [{name: row[name] for name in ("question", "context")} for row in read_lines(data)]
    luke("eval", "--load", model, "--eval-data-path", data, "--save", folder / "eval")
    luke(
        "predict", "--load", model, "--data-path", write_lines(folder / "asked.jsonl", asked), "--save", folder / "cli"
    )
    from_python = [each["prediction"] for each in tunebook.load(model, device="cpu").predict(asked)]
    assert predictions(folder / "eval") == predictions(folder / "cli") == from_python
    return from_python


def test_the_labels_do_not_decide_whether_a_model_abstains_and_export_does(luke, run, rows, tmp_path):
    assert all(answers_of(luke, run, rows, tmp_path)) and not (tmp_path / "eval/null_odds.json").exists()
    strict = ["--load", run, "--no-answer-threshold", -100]
    assert "name a new folder with --save" in luke.refuses("export", strict)
    luke("export", strict, "--save", tmp_path / "strict")
    assert answers_of(luke, tmp_path / "strict", rows, tmp_path) == [""] * 4
    card = (tmp_path / "strict/README.md").read_text()
    assert "more than -100" in card and "No scores are recorded" in card

    luke("predict", strict, "--question", "Where?", "--context", "In Oslo.", "--save", tmp_path / "one")
    assert predictions(tmp_path / "one") == [""]
    with pytest.raises(tunebook.InputError, match="has no effect"):
        tunebook.load(run, squad_version="1.1", no_answer_threshold=1)


@pytest.mark.parametrize(("odds", "abstains"), [((-5, 5), True), ((-5, -5), False), ((5, 5), False)])
def test_a_foreign_model_is_tried_on_questions_of_our_own(run, tmp_path, monkeypatch, odds, abstains):
    foreign = shutil.copytree(run / "export", tmp_path / "foreign", ignore=shutil.ignore_patterns("args.json"))
    monkeypatch.setattr(abstention, "null_odds", lambda windows: odds[windows[0].question % 2])
    assert tunebook.load(foreign)._config.squad_version == ("2.0" if abstains else "auto")


@pytest.mark.scale
@pytest.mark.parametrize(
    ("name", "abstains"),
    [("deepset/tinyroberta-squad2", True), ("distilbert/distilbert-base-cased-distilled-squad", False)],
)
def test_published_models_abstain_if_they_have_learned_to(luke, tmp_path, name, abstains):
    passage = "The canal was dug in 1827, and links Leeds with the sea."
    asked = [("When was the canal dug?", "1827"), ("Who designed the cathedral?", "")]
    data = write_lines(tmp_path / "a.jsonl", [{"question": q, "context": passage, "answer": a} for q, a in asked])
    first, second = answers_of(luke, name, data, tmp_path)
    assert first == "1827" and (second == "") == abstains


def test_a_model_without_a_head_gives_no_answers(luke, base, rows, tmp_path):
    luke("export", "--load", base, "--save", tmp_path / "copy")
    assert not any("qa_outputs" in name for name in tensors(tmp_path / "copy"))
    for verb, flag, folder in (("eval", "--eval-data-path", base), ("predict", "--data-path", tmp_path / "copy")):
        assert "has no answer head" in luke.refuses(verb, "--load", folder, flag, rows, "--save", tmp_path / verb)
    with pytest.raises(tunebook.InputError, match="has no answer head"):
        tunebook.load(base, recipe="luke_squad")


def test_the_candidates_travel_with_the_weights(luke, run, rows, tmp_path):
    moved = shutil.copytree(run / "export", tmp_path / "moved")
    flags = ["eval", "--eval-data-path", rows, "--save", tmp_path / "out", "--load"]
    for folder in (moved, run / "checkpoints/step-1"):
        assert "1.0 entities per window" in luke(flags, folder)  # "sailed", and not the two ports
        assert read_json(tmp_path / "out/nbest.json") == read_json(run / "nbest.json")
    (moved / "mention_candidates.json").rename(tmp_path / "table.json")
    assert "--mention-candidates table.json, and does not hold them" in luke.refuses(flags, moved)
    luke("export", "--load", moved, "--mention-candidates", tmp_path / "table.json", "--save", tmp_path / "mended")
    assert read_json(tmp_path / "mended/mention_candidates.json") == {"Voyages": {"sailed": "Oslo"}}


def test_diff_shows_the_half_that_fell(luke, tmp_path):
    rows = [
        {"id": n, "question": "Where?", "context": f"{n}: in Oslo.", "answer": "Oslo" * (n < 10)} for n in range(30)
    ]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    for name, said in (("a", "Oslo"), ("b", "")):
        (tmp_path / "said.json").write_text(json.dumps(dict.fromkeys(range(30), said)))
        luke("eval", "--predictions", tmp_path / "said.json", "--eval-data-path", data, "--save", tmp_path / name)
    assert {"has_answer_f1", "no_answer_f1"} <= read_json(tmp_path / "a/eval.json")["intervals"].keys()
    diff([tmp_path / "a", tmp_path / "b"], tmp_path / "diff")
    scores = read_json(tmp_path / "diff/diff.json")["scores"]
    found = [scores[name]["difference"] for name in ("f1", "has_answer_f1", "no_answer_f1")]
    assert found == pytest.approx([100 / 3, -100, 100]) and scores["has_answer_f1"]["b_is"] == "worse"


def test_a_threshold_is_scored_on_other_passages_than_chose_it():
    random, passages, gains = np.random.RandomState(0), [*map(str, range(40))], []
    for _ in range(200):  # The odds say nothing, so no threshold beats 50. On its own questions, one gets about 59.
        answering = 100.0 * random.randint(2, size=40)
        gains.append(threshold_scores(random.randn(40), answering, 100 - answering, passages)["best_f1"])
    assert np.mean(gains) == pytest.approx(50, abs=2)
    answering = [100] * 20 + [0] * 20
    found = threshold_scores([3] * 20 + [5] * 20, answering, answering[::-1], passages)
    assert found == {"best_f1": 100, "best_f1_threshold": 4}
    assert threshold_scores([3, 5], [100, 0], [0, 100], ["one"] * 2) == {}


def decoded(starts, ends, limit, places=0):
    """Of a passage of 60 one-letter words."""
    logits, offsets = torch.zeros(2, 61), np.array([(2 * n, 2 * n + 1) for n in range(60)])
    for side, peaks in enumerate((starts, ends)):
        logits[side, [1 + token for token in peaks]] = torch.tensor([*peaks.values()], dtype=torch.float)
    fields = {"input_ids": offsets[:0], "entities": offsets[:0], "offsets": offsets, "answer": (0, 0)}
    return decode_window(
        Window(index=0, tokens=61, question=0, passage_at=1, **fields), "a " * 60, logits, limit, 3, places
    )


def test_without_a_limit_a_long_answer_wins_but_two_short_ones_are_not_joined():
    assert decoded({2: 9}, {50: 9}, None).spans[0] == Span(16, 4, 101)
    assert decoded({2: 9, 49: 7.5}, {3: 8, 50: 9}, None).spans[0] == Span(17, 4, 7)
    assert decoded({2: 9, 49: 7.5}, {3: 8, 50: 9}, 60).spans[0] == Span(18, 4, 101)


def test_top_k_gives_distinct_places():
    result = decoded({2: 9, 3: 8, 20: 5, 40: 3}, {4: 9, 5: 8, 21: 5, 40: 3}, 5, places=3)
    assert all(span.overlaps(result.spans[0]) for span in result.spans)
    assert result.places == [Span(18, 4, 9), Span(10, 40, 43), Span(6, 80, 81)]
    other_window = WindowResult(0, [], [Span(12, 8, 20), Span(7, 100, 101)], 0)
    assert [span.start for span in best_places([result, other_window], 3)] == [4, 40, 100]


def test_top_k_is_the_same_in_python_and_on_the_command_line(luke, run, model, tmp_path):
    passage = "The ship sailed from Lisbon. " * 120
    printed = luke(
        "predict", "--load", run, "--question", "Where?", "--context", passage, "--top-k", 3, "--save", tmp_path
    )
    answer = model.predict("Where?", passage, top_k=3)
    assert answer["top"] == read_lines(tmp_path / "predictions.jsonl")[0]["top"] and "place 3: " in printed
    assert (answer["top"][0]["text"], answer["top"][0]["probability"]) == (answer["prediction"], answer["confidence"])
    assert all(a["end"] <= b["start"] or b["end"] <= a["start"] for a, b in combinations(answer["top"], 2))


def test_predict_takes_a_data_frame(model):
    frame = pytest.importorskip("pandas").DataFrame(ROWS, index=[7, 5, 3, 1]).assign(title=math.nan)
    assert model.predict(frame) == model.predict(frame["question"], frame["context"]) == model.predict(ROWS)


def test_predict_takes_any_iterable(model, tmp_path):
    questions, passages = ([row[name] for row in ROWS] for name in ("question", "context"))
    expected = model.predict(questions, passages)
    for number, passage in enumerate(passages):
        (tmp_path / f"{number}.txt").write_text(passage, "utf-16")
    for given in (
        (iter(questions), np.array(passages)),
        (questions, [io.StringIO(passages[0]), io.BytesIO(passages[1].encode()), *passages[2:]]),
        (iter(ROWS),),
    ):
        assert model.predict(*given) == expected
    files = [{"file": tmp_path / f"{number}.txt"} for number in range(4)]
    assert model.predict(questions, tmp_path) == [*map(dict.__or__, expected, files)]
    assert model.predict(ROWS[0]) == model.predict(questions[0], io.StringIO(passages[0]))
    assert model.predict(iter([]), "In Oslo.") == []
    for given, cause in (((questions, passages[:2]), "4 questions for 2 passages"), (("Where?",), "its `context`")):
        with pytest.raises(tunebook.InputError, match=cause):
            model.predict(*given)
