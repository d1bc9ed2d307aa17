import json

import pytest

from tests.helpers import read_json, read_lines, write_lines
from tunebook.recipes.luke_squad.scores.squad import score_answer, unspaced_language


@pytest.mark.parametrize(
    ("language", "prediction", "answer", "scores"),
    [
        (None, "“Oslo”", "Oslo", (0, 0)),
        ("en", "the “Oslo”", "Oslo", (1, 1)),
        ("de", "Die Stadt eines Königs", "Stadt Königs", (1, 1)),
        ("de", "the Stadt", "Stadt", (0, 2 / 3)),
        ("es", "¿unas casas?", "las casas", (1, 1)),
        ("vi", "chiếc xe của tôi", "xe tôi", (1, 1)),
        ("hi", "भारत।", "भारत", (1, 1)),
        ("ar", "الكتاب", "كتاب", (1, 1)),
        (None, "北京大学", "北京", (0, 0)),
        ("zh", "《北京大学》", "北京", (0, 2 / 3)),
        ("zh", "1898年", "1898", (0, 2 / 3)),
        ("th", "แมวดำ", "แมว", (0, 3 / 4)),
    ],
)
def test_answers_are_compared_by_the_rule_of_their_language(language, prediction, answer, scores):
    assert score_answer(prediction, [answer], version_2=False, language=language) == pytest.approx(scores)


@pytest.mark.parametrize(
    ("passage", "language"),
    [
        ("北京大学创办于1898年, 英文名是 Peking University。", "zh"),
        ("東京大学は日本の大学です。", "ja"),
        ("แมวดำนอนอยู่ที่บ้าน", "th"),
        ("The dynasty, which Kublai Khan founded, was called 大元 by its own officials.", None),
        ("서울은 한국의 수도이다.", None),
    ],
)
def test_a_passage_shows_a_language_without_spaces(passage, language):
    assert unspaced_language(passage) == language


def test_each_question_is_scored_by_the_rule_of_its_passage(luke, tmp_path):
    answer = "北京大学" * 4
    chinese = {"id": "zh", "question": "哪里", "context": f"在{answer}。", "answer": answer}
    english = {"id": "en", "question": "Where?", "context": "In “Oslo”, they said.", "answer": "Oslo"}
    (tmp_path / "said.json").write_text(json.dumps({"zh": answer[:8], "en": "“Oslo”"}))
    flags = ["eval", "--eval-data-path", write_lines(tmp_path / "a.jsonl", [chinese, english])]
    flags += ["--predictions", tmp_path / "said.json"]
    assert "warning" not in luke(flags, "--save", tmp_path / "own")
    luke(flags, "--language", "en", "--save", tmp_path / "given")
    for name, expected in (("own", [200 / 3, 0]), ("given", [0, 100])):
        assert [row["f1"] for row in read_lines(tmp_path / name / "predictions.jsonl")] == pytest.approx(expected)
        assert read_json(tmp_path / name / "eval.json")["f1"] == pytest.approx(sum(expected) / 2)
