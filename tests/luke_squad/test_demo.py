import shlex

import pytest
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from tests.helpers import predictions, read_json, read_lines, write_lines


@pytest.fixture(scope="module")
def demo(luke, tmp_path_factory):
    run = tmp_path_factory.mktemp("demo")
    return run, luke("--save", run)


def test_demo_learns_and_answers_the_suggested_question(luke, demo, tmp_path):
    run, printed = demo
    assert read_json(run / "eval.json")["f1"] >= 90 and read_lines(run / "metrics.jsonl")[0]["eval/f1"] < 40
    assert "3.0 entities per window" in printed
    luke(shlex.split(printed.splitlines()[-1])[2:], "--save", tmp_path)
    assert predictions(tmp_path) == ["Oslo"]


def test_entities_change_the_outputs(luke, demo, tmp_path):
    run, _ = demo
    flags = ["eval", "--load", run, "--eval-data-path", run / "demo-data/test.json", "--eval-batch-size", 64]
    luke(flags, "--save", tmp_path / "with")
    luke(flags, "--save", tmp_path / "without", "--no-entities")
    trained, same, other = (
        torch.tensor([spans[0]["score"] for spans in read_json(folder / "nbest.json").values()])
        for folder in (run, tmp_path / "with", tmp_path / "without")
    )
    assert torch.allclose(same, trained, atol=1e-4) and (other - trained).abs().mean() > 0.05


def test_plain_transformers_loads_the_export_and_agrees(demo):
    run, _ = demo
    model, report = AutoModelForQuestionAnswering.from_pretrained(run / "export", output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(run / "export")
    assert not any(report.values())
    paragraph = read_json(run / "demo-data/test.json")["data"][0]["paragraphs"][0]
    context = paragraph["context"]
    found = sorted((context.index(title), title) for title in tokenizer.entity_vocab if title in context)
    entities = {
        "entities_pair": [title for _, title in found],
        "entity_spans_pair": [(at, at + len(title)) for at, title in found],
    }
    for question in paragraph["qas"]:
        output = model(
            **tokenizer(question["question"], context, entities=[], entity_spans=[], **entities, return_tensors="pt")
        )
        best = read_json(run / "nbest.json")[question["id"]][0]["score"]
        assert (output.start_logits.max() + output.end_logits.max()).item() == pytest.approx(best, abs=1e-4)


def test_unanswerable_questions(luke, demo, tmp_path):
    run, _ = demo
    rows = []
    for paragraph in read_json(run / "demo-data/train.json")["data"][0]["paragraphs"][:100]:
        asked = paragraph["qas"][0]
        rows.append(asked | {"context": paragraph["context"]})
        rows.append(
            {"id": asked["id"] + "-no", "question": "Who paid?", "context": paragraph["context"], "answers": []}
        )
    data = write_lines(tmp_path / "v2.jsonl", rows)
    luke(
        "--load",
        run,
        "--data-path",
        data,
        "--eval-data-path",
        data,
        "--epochs",
        4,
        "--lr",
        1e-3,
        "--save",
        tmp_path / "run",
    )
    scores = read_json(tmp_path / "run/eval.json")
    assert scores["no_answer_f1"] > 90 and scores["has_answer_f1"] > 90 and scores["best_f1"] > 90
    assert read_json(tmp_path / "run/null_odds.json").keys() == read_json(tmp_path / "run/predictions.json").keys()

    flags = ["eval", "--load", tmp_path / "run", "--eval-data-path", data, "--save", tmp_path]
    luke(flags, "--no-answer-threshold", 1e6)
    assert read_json(tmp_path / "eval.json")["no_answer_f1"] == 0
    luke(flags, "--no-answer-threshold", scores["best_f1_threshold"])
    assert read_json(tmp_path / "eval.json")["f1"] >= max(scores["f1"], scores["best_f1"])
