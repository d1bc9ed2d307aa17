"""From documents to fields, and `review`, in the three VLM recipes."""

import json
import re
from pathlib import Path

import jsonschema
import openpyxl
import pytest
from PIL import Image

import tunebook
from tests.helpers import Recipe, noise, predictions, read_json, read_lines, write_lines
from tests.objectives import first_groups
from tests.receipts import SCHEMA, write_receipts
from tests.stand_in_server import completion, stand_in_server
from tunebook.extraction.schema import fields_of

VLM = Recipe("any_vlm")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("receipts")


@pytest.fixture(scope="module")
def data(folder):
    return write_receipts(folder)


@pytest.fixture(scope="module")
def run(folder, data):
    """Its schema is that of the data."""
    VLM("--load", "tiny", data, "--train-iters", 40, "--lr", 5e-3, "--no-eval-first", "--save", folder / "run")
    return folder / "run"


def shown(folder):
    return [Path(name).name for name in re.findall(r'<img alt="([^"]*)"', (folder / "review.html").read_text())]


@pytest.mark.parametrize("name", ["any_vlm", "deepseek_ocr2", "glm4v_moe"])
def test_even_an_untrained_model_fills_the_sheet_and_the_review_page(name, folder, data, tmp_path):
    recipe, run = Recipe(name), tmp_path / "run"
    flags = ["--schema", folder / "schema.json", "--max-new-tokens", 48, *["--no-thinking"] * (name == "glm4v_moe")]
    recipe("--load", "tiny", data, flags, "--train-iters", 1, "--no-eval-first", "--save", run)
    scores, rows = read_json(run / "eval.json"), read_lines(run / "predictions.jsonl")
    said, wanted = ([json.loads(row[side]) for row in rows] for side in ("prediction", "reference"))
    assert [*wanted[0]] == ["shop", "paid"] and scores["valid_json"] == 100 and "field.paid" in scores["intervals"]
    right = {key: 25 * sum(a[key] == b[key] for a, b in zip(said, wanted, strict=True)) for key in wanted[0]}
    assert scores["field.shop"] == right["shop"] and scores["field_f1"] == sum(right.values()) / 2 < 100
    assert all(words in (run / "report.html").read_text() for words in ("share of each field", "wrong field(s)"))

    recipe("predict", "--load", run / "export", "--images", folder / "pool", "--save", tmp_path / "out")
    titles, *cells = openpyxl.load_workbook(tmp_path / "out/fields.xlsx")["fields"].values
    assert titles[2:] == ("shop", "paid") and len(cells) == 8 and {row[2] for row in cells} <= {"=Tea", "007"}
    jsonschema.validate(read_json(tmp_path / "out/new-0.json"), SCHEMA)
    assert not [*tmp_path.glob("out/*.md")]
    assert {Path(row["file"]).parent.name for row in read_lines(tmp_path / "out/predictions.jsonl")} == {"pool"}

    recipe(
        "review",
        "--load",
        run,
        "--images",
        folder / "pool",
        "--count",
        3,
        "--accept-above",
        0,
        "--save",
        tmp_path / "next",
    )
    accepted = read_lines(tmp_path / "next/accepted.jsonl")
    names = [*shown(tmp_path / "next"), *(Path(row["image"]).name for row in accepted)]
    assert sorted(names) == [f"new-{n}.png" for n in range(5)]
    least = {
        Path(row["id"]).name: min(row["confidences"].values()) for row in read_lines(tmp_path / "out/predictions.jsonl")
    }
    assert [least[each] for each in names] == sorted(least[each] for each in names)
    assert "2 row(s) are model-labelled" in recipe(
        "check", "--load", run, "--data-path", tmp_path / "next/accepted.jsonl"
    )


def test_an_accelerator_reads_the_same_fields(run, folder, accelerator):
    expected = tunebook.load(run, device="cpu").predict(folder / "1.png")
    for dtype, tolerance in (("fp32", 2e-3), ("bf16", 0.1)):
        found = tunebook.load(run, device=f"{accelerator}:0", dtype=dtype).predict(folder / "1.png")
        assert found["values"] == expected["values"]
        assert found["confidences"] == pytest.approx(expected["confidences"], abs=tolerance)


def test_the_datas_schema_holds_in_python_and_in_grpo(run, folder, tmp_path):
    schema = json.loads(read_json(run / "export/args.json")["settings"]["schema"])
    assert schema["properties"] == {"paid": {"type": "boolean"}, "shop": {"type": "string"}}
    result = tunebook.load(run, device="cpu").predict(folder / "1.png")
    assert result["values"] == {"paid": True, "shop": "007"} and 0.5 < result["confidences"]["shop"] <= 1

    (tmp_path / "mine.py").write_text(
        "import json\ndef mine(output, row):\n    return output.stopped and len(json.loads(output)['shop'])"
    )
    rows = write_lines(tmp_path / "rows.jsonl", [{"image": str(folder / f"pool/new-{n}.png")} for n in range(4)])
    flags = [
        "--objective",
        "grpo",
        "--reward",
        f"{tmp_path / 'mine.py'}:mine",
        "--temperature",
        2,
        "--max-new-tokens",
        99,
    ]
    with first_groups() as groups:
        VLM("--load", run, "--data-path", rows, flags, "--train-iters", 1, "--save", tmp_path / "rl")
    assert len({reward for _, _, rewards in groups for reward in rewards}) > 2


def test_an_output_that_is_cut_off_is_a_failure(run, folder, tmp_path):
    flags = ["--load", run, "--max-new-tokens", 20, "--save"]
    assert "were cut off" in VLM.refuses("predict", "--images", folder / "0.png", flags, tmp_path / "out")
    assert read_json(tmp_path / "out/0.json") is None
    VLM("eval", "--eval-data-path", folder / "test.jsonl", flags, tmp_path / "scores")
    scores = read_json(tmp_path / "scores/eval.json")
    assert (
        scores["valid_json"] == scores["field.paid"] == scores["field_f1"] == 0 and predictions(tmp_path / "scores")[0]
    )


def test_model_labels_are_never_evaluated_on(folder, data, tmp_path):
    rows = [row | ({"labelled_by": "model"} if n else {}) for n, row in enumerate(read_lines(folder / "train.jsonl"))]
    mixed = write_lines(folder / "mixed.jsonl", [*rows, *read_lines(folder / "test.jsonl")[:1]])
    flags = ["--load", "tiny", "--max-new-tokens", 2, "--save"]
    assert "5 evaluation row(s) are model-labelled" in VLM.refuses(
        "eval", "--eval-data-path", mixed, flags, tmp_path / "no"
    )
    VLM("--data-path", mixed, "--val-ratio", 0.9, "--train-iters", 1, "--no-eval-first", flags, tmp_path / "run")
    assert [row["id"] for row in read_lines(tmp_path / "run/predictions.jsonl")] in (["1"], ["7"])


def test_review_leaves_out_copies_of_evaluation_images(run, folder, tmp_path):
    picture = Image.open(noise(tmp_path / "small.png", 6, 6)).resize((300, 300), Image.Resampling.BICUBIC)
    picture.save(tmp_path / "evaluated.png")
    noise(tmp_path / "pool/new.png", 64, 64, 99)
    picture.save(tmp_path / "pool/copy.jpg", quality=90)
    rows = write_lines(tmp_path / "test.jsonl", [{"image": "evaluated.png", "text": {"shop": "x"}}])
    VLM("review", "--load", run, "--images", tmp_path / "pool", "--eval-data-path", rows, "--save", tmp_path / "next")
    assert shown(tmp_path / "next") == ["new.png"]


def test_a_server_gets_the_schema_and_gives_the_confidences(run, folder, tmp_path):
    def answer(_request):
        tokens = {'{"paid": true, "shop":': -0.01, ' "Tea"': -1, "}": 0}
        status, body = completion("".join(tokens))
        body["choices"][0]["logprobs"] = {
            "content": [{"token": token, "logprob": own} for token, own in tokens.items()]
        }
        return status, body

    flags = ["--load", run, "--images", folder / "pool/new-0.png", "--server"]
    with stand_in_server(answer) as server:
        VLM("review", flags, server.url, "--count", 0, "--accept-above", 0.3, "--save", tmp_path / "next")
        VLM("predict", flags, server.url, "--save", tmp_path / "out")
    assert [*server.requests[0]["response_format"]["json_schema"]["schema"]["properties"]] == ["paid", "shop"]
    assert read_lines(tmp_path / "out/predictions.jsonl")[0]["confidences"]["shop"] == pytest.approx(0.3679, abs=1e-4)
    assert json.loads(read_lines(tmp_path / "next/accepted.jsonl")[0]["text"])["shop"] == "Tea"
    with stand_in_server(lambda _: completion('{"paid": "maybe"}')) as server:
        assert "do not follow the schema" in VLM.refuses("predict", flags, server.url, "--save", tmp_path / "invalid")
        assert "gives no `logprobs`" in VLM.refuses("review", flags, server.url, "--save", tmp_path / "unknown")


def test_a_document_stays_on_one_side_with_a_scorer_and_with_model_labels(folder, data, tmp_path):
    (tmp_path / "mine.py").write_text("def mine(output, row):\n    return 1")
    rows = [row | {"group": n // 3} for n, row in enumerate(read_lines(folder / "train.jsonl"))]
    rows = [row | ({} if n % 3 else {"labelled_by": "model"}) for n, row in enumerate(rows)]
    flags = ["--val-ratio", 0.5, "--train-iters", 1, "--max-new-tokens", 2, "--metric", f"{tmp_path / 'mine.py'}:mine"]
    printed = VLM(
        "--load", "tiny", "--data-path", write_lines(folder / "groups.jsonl", rows), flags, "--save", tmp_path / "run"
    )
    assert [row["id"] for row in read_lines(tmp_path / "run/predictions.jsonl")] in (["2", "3"], ["5", "6"])
    assert "training on 3 samples" in printed


def test_glm_asks_new_documents_what_its_rows_asked_and_diff_pairs_any_spelling(folder, data, tmp_path):
    glm, question = Recipe("glm4v_moe"), "<image>Read this invoice"
    for split in ("train", "test"):
        rows = [
            {"image": row["image"], "question": question, "answer": json.dumps(row["text"], indent=1)}
            for row in read_lines(folder / f"{split}.jsonl")
        ]
        write_lines(folder / f"asked-{split}.jsonl", rows)
    test = ["--eval-data-path", folder / "asked-test.jsonl", "--max-new-tokens", 48]
    glm(
        "--load",
        "tiny",
        "--data-path",
        folder / "asked-train.jsonl",
        test,
        "--schema",
        folder / "schema.json",
        "--train-iters",
        1,
        "--save",
        tmp_path / "run",
    )
    flags = ["--load", tmp_path / "run", "--images", folder / "pool", "--save", tmp_path / "next"]
    glm("review", flags, "--count", 0, "--accept-above", 0)
    assert {row["question"] for row in read_lines(tmp_path / "next/accepted.jsonl")} == {"Read this invoice"}
    assert "Give --accept-above again" in glm.refuses("review", flags)
    assert "holds a review" in glm.refuses("predict", flags)
    glm("eval", "--load", tmp_path / "run", test, "--schema", "none", "--save", tmp_path / "free")
    valid = tunebook.diff(tmp_path / "free", tmp_path / "run", save=tmp_path / "diff")["scores"]["valid_json"]
    assert (valid["a"], valid["b"]) == (0, 100)


@pytest.mark.parametrize("name", ["any_vlm", "glm4v_moe"])
def test_reviewed_rows_ask_as_the_training_rows_did(name, folder, data, tmp_path):
    recipe, asked = Recipe(name), {"prompt": "Read it.", "system": "You read receipts."}
    rows = write_lines(folder / f"{name}.jsonl", [row | asked for row in read_lines(folder / "train.jsonl")])
    flags = ["--load", "tiny", "--schema", folder / "schema.json", "--max-new-tokens", 48, "--train-iters", 1]
    recipe(flags, "--data-path", rows, "--save", tmp_path / "first")
    chosen = ["--images", folder / "pool", "--count", 0, "--accept-above", 0]
    recipe("review", "--load", tmp_path / "first", chosen, "--save", tmp_path / "next")
    recipe(flags, "--data-path", rows, tmp_path / "next/accepted.jsonl", "--save", tmp_path / "second")
    used = read_json(tmp_path / "second/args.json")["rows_used"]
    assert {key: used[key] for key in asked} == {key: [text] for key, text in asked.items()}


def test_a_field_that_may_be_null_may_stay_empty_in_review():
    properties = {"shop": {"type": "string"}, "tip": {"type": ["number", "null"]}}
    fields = fields_of({"type": "object", "properties": properties, "required": [*properties]})
    assert [field.is_required for field in fields] == [True, False]


def test_glm_scores_fields_inside_its_box_tokens_and_numbers_by_value(tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"query": "Total?", "response": '{"total": 12.00}'}])
    with stand_in_server(lambda _: completion('<|begin_of_box|>{"total": 12}<|end_of_box|>')) as server:
        Recipe("glm4v_moe")(
            "eval", "--load", "tiny", "--eval-data-path", rows, "--server", server.url, "--save", tmp_path / "out"
        )
    scores = read_json(tmp_path / "out/eval.json")
    assert scores["field_f1"] == scores["field.total"] == scores["valid_json"] == 100
