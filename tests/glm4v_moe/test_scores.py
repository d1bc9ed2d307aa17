"""What `eval`, `predict` and `check` make of several sources, boxes and questions."""

import pytest

from tests.helpers import noise, read_json, read_lines, steps, write_lines
from tunebook.recipes.glm4v_moe import evaluate
from tunebook.recipes.glm4v_moe.inputs.boxes import answer_iou
from tunebook.recipes.glm4v_moe.inputs.chat import Chat
from tunebook.recipes.glm4v_moe.model.tiny import tiny_processor
from tunebook.vlm import Generated


def box(text):
    return f"<|begin_of_box|>{text}<|end_of_box|>"


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("It is at (0, 0, 10, 5).", box("[[0,0,10,10]]"), 0.5),
        (box("[[20,20,30,30],[5,0,15,10]]"), box("[[0,0,10,10],[20,20,30,30]]"), (1 + 1 / 3) / 2),
        (box("[[0,0,10,10],[0,0,10,10]]"), '{"bbox_2d": [0, 0, 10, 10]}', 0.5),
        ("Nowhere", box("[[0,0,10,10]]"), 0),
        ("[1, 2, 3, 4]", "[1, 2, 3, 4]", None),
    ],
)
def test_iou(prediction, reference, expected):
    assert answer_iou(prediction, reference) == pytest.approx(expected)


def test_each_source_is_scored_under_its_name(glm, base, tmp_path, monkeypatch):
    encoder = Chat(tiny_processor(), thinking=True).encoder

    def repeat_the_question(_model, samples, _dtype, **_):
        texts = [encoder.decode(sample.input_ids.tolist()).split("<|user|>\n")[1] for sample in samples]
        return [Generated(encoder.encode(text.partition("<|assistant|>")[0]), True) for text in texts]

    def scores(*flags):
        glm("eval", "--load", base, "--thinking", "--eval-data-path", *flags, "--save", tmp_path / "out")
        return read_json(tmp_path / "out/eval.json")

    monkeypatch.setattr(evaluate, "generate", repeat_the_question)
    pairs = [(box("Yes"), "Yes"), ("no", "No"), ("a", "b"), ("c", "c")]
    words = write_lines(tmp_path / "words.jsonl", [{"query": said, "response": wanted} for said, wanted in pairs])
    places = write_lines(tmp_path / "places.jsonl", [{"query": "[0,0,10,5]", "response": box("[[0,0,10,10]]")}])
    both, alone = scores(words, places), scores(words, "--fold-case")
    assert [both[f"{name}exact_match"] for name in ("", "words/", "places/")] == [40, 50, 0]
    assert both["iou"] == both["places/iou"] == 50 and "words/iou" not in both and "iou" not in alone
    assert alone["exact_match"] == 75 and alone["loss"] == pytest.approx(both["words/loss"], abs=1e-5)


def test_val_ratio_keeps_a_pictures_rows_together(glm, base, tmp_path):
    names = [noise(tmp_path / f"{number}.png", 28, 28, number).name for number in range(4)]
    rows = [{"id": f"{name}-{n}", "query": "?", "response": "A", "image": name} for name in names for n in range(3)]
    flags = ["--data-path", write_lines(tmp_path / "rows.jsonl", rows), "--val-ratio", 0.25, "--max-new-tokens", 1]
    glm("--load", base, flags, "--no-eval-first", "--global-batch-size", 3, "--save", tmp_path / "run")
    held_out = [row["id"].partition("-")[0] for row in read_lines(tmp_path / "run/predictions.jsonl")]
    assert len(held_out) == 3 and len(set(held_out)) == 1 and len(steps(tmp_path / "run")) == 3


def test_check_takes_questions_and_warns_of_long_answers(glm, base, tmp_path):
    check, picture = ["check", "--load", base], noise(tmp_path / "a.png", 28, 28)
    assert "x1<|end_of_image|>What?<|assistant|>" in glm(check, "--question", "What?", "--images", picture)
    (table := tmp_path / "questions.csv").write_text("Question,Image,Answer,Note\nWhat?,a.png,,x\n")
    assert "no answer" in glm.refuses(check, "--data-path", table)
    assert "note (1)" in glm(check, "--data-path", table, "--unlabelled")

    # Three letters and the stop token.
    data = write_lines(tmp_path / "rows.jsonl", [{"query": "?", "response": "abc"}])
    flags = [*check, "--eval-data-path", data, "--no-thinking", "--max-new-tokens"]
    assert "--max-new-tokens 3" in glm(flags, 3) and "--max-new-tokens" not in glm(flags, 4)
