import json

import pytest

from tests.helpers import read_json, write_lines
from tunebook.recipes.luke_squad.scores.squad import score_answer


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


def test_chinese_answers_get_advice_and_then_their_own_rule(luke, base, tmp_path):
    answer = "北京大学" * 4  # 48 bytes, and as many tokens
    write_lines(tmp_path / "a.jsonl", [{"id": "q", "question": "哪里", "context": f"在{answer}。", "answer": answer}])
    (tmp_path / "said.json").write_text(json.dumps({"q": answer[:8]}))
    flags = ["eval", "--eval-data-path", tmp_path / "a.jsonl"]
    assert "99% fit in --max-answer-length 48" in luke(flags, "--load", base, "--save", tmp_path / "model")
    flags += ["--predictions", tmp_path / "said.json"]
    assert "Add --language zh" in luke(flags, "--save", tmp_path / "squad")
    assert "warning" not in luke(flags, "--language", "zh", "--save", tmp_path / "mlqa")
    assert [read_json(tmp_path / name / "eval.json")["f1"] for name in ("squad", "mlqa")] == pytest.approx([0, 200 / 3])
