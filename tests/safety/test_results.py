"""For every recipe: intervals, the report, `tunebook diff`, and the Python API."""

import contextlib
import io
import re
import shutil
import sys
from unittest import mock

import pytest

import tunebook
from tests.helpers import ROOT, Recipe, read_json, read_lines, write_lines, write_six_rows
from tunebook.cli.command import main
from tunebook.training import Run

RECIPES = ("glm4v_moe", "deepseek_ocr2", "luke_squad", "vision_petl")
HOSTILE = "<script>alert(1)</script>"


def diff(*arguments, status=0):
    printed = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["tunebook", "diff", *map(str, arguments)]),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        assert main() == status, printed.getvalue()
    return printed.getvalue()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_six_rows(tmp_path_factory.mktemp("six"))


def job(name, data):
    short = ["--max-new-tokens", 3] if name in RECIPES[:2] else []
    files = ["--data-path", data[name], "--eval-data-path", data[name]]
    return [
        "--load",
        "tiny",
        *files,
        "--train-iters",
        4,
        "--global-batch-size",
        6,
        "--lr",
        3e-3,
        "--eval-first",
        *short,
    ]


@pytest.fixture(scope="module", params=RECIPES)
def trained(request, data, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    return request.param, run, Recipe(request.param)(job(request.param, data), "--save", run)


def test_headline_scores_have_intervals(trained):
    name, run, printed = trained
    scores, page = read_json(run / "eval.json"), (run / "report.html").read_text()
    headline = sys.modules[f"tunebook.recipes.{name}.config"].Config.SCORES.keys() & scores.keys()
    assert scores["intervals"].keys() >= headline and len(headline) > 1
    for score, (low, high) in scores["intervals"].items():
        assert low - 1e-9 <= scores[score] <= high + 1e-9
        assert f"{score} {scores[score]:.4g} [{low:.4g}, {high:.4g}]" in printed and f"[{low:.4g}, {high:.4g}]" in page
    assert all(0 < row["confidence"] <= 1 for row in read_lines(run / "predictions.jsonl"))
    assert all(title in page for title in ("Gradient norm", "Peak memory", "accepted without review", "tokens_per_s"))
    # Two points are no curve. The vision recipe evaluates after each epoch.
    assert ("Held-out" in page) == (name == "vision_petl")
    if name in RECIPES[:2]:
        assert re.search(r"<b>\d\.png \(id \d\)", page) and "<dt>before training</dt>" in page


def test_a_model_that_has_learned_nothing_calls_no_label_wrong(trained):
    _, run, printed = trained
    assert not read_lines(run / "doubtful_labels.jsonl")
    assert "likely to be wrong" not in printed + (run / "report.html").read_text()


def test_one_run_is_compared_with_its_start(trained, tmp_path):
    _, run, _ = trained
    printed = diff(run, "--save", tmp_path)
    before, after = read_lines(run / "metrics.jsonl")[0], read_json(run / "eval.json")
    for name, own in read_json(tmp_path / "diff.json")["scores"].items():
        assert (own["a"], own["b"]) == pytest.approx((before[f"eval/{name}"], after[name])) and name in printed
        assert own["interval"][0] - 1e-9 <= own["difference"] <= own["interval"][1] + 1e-9
        assert name != "loss" or own["b_is"] == ("better" if own["interval"][1] < 0 else "not clearly different")


def test_load_gives_the_runs_own_predictions(trained, data):
    name, run, _ = trained
    rows, folder = read_lines(data[name]), data[name].parent
    inputs = {
        "glm4v_moe": lambda row: (row["query"], str(folder / row["images"][0])),
        "luke_squad": lambda row: (row["question"], row["context"]),
    }.get(name, lambda row: (str(folder / row["image"]),))
    model = tunebook.load(str(run / "export" if len(name) % 2 else run), device="cpu")
    for row, expected in list(zip(rows, read_lines(run / "predictions.jsonl"), strict=True))[1::2]:
        found = model.predict(*inputs(row))
        assert found["prediction"] == expected["prediction"].strip()
        assert found["confidence"] == pytest.approx(expected["confidence"], rel=1e-3)


@pytest.fixture
def score(tmp_path):
    """Scores answers to questions, of which each four share a passage, and gives the folder."""

    def score(name, wrong, order=range(40), reference="Oslo"):
        rows = [
            {
                "id": f"{name}{n}",
                "question": f"{HOSTILE} {n}?",
                "context": f"Oslo, Rome {n // 4}",
                "answers": [reference],
            }
            for n in order
        ]
        answers = {f"{name}{n}": "Bern" if n in wrong else "Oslo" for n in order}
        write_lines(tmp_path / "answers.json", [answers])
        flags = [
            "--eval-data-path",
            write_lines(tmp_path / "a.jsonl", rows),
            "--predictions",
            tmp_path / "answers.json",
        ]
        Recipe("luke_squad")("eval", flags, "--save", tmp_path / name)
        return tmp_path / name

    return score


def test_a_gain_counts_only_if_it_is_spread_over_the_passages(score, tmp_path):
    best, out = score("best", wrong=[39], order=range(39, -1, -1)), ["--save", tmp_path / "diff"]
    printed = diff(score("spread", wrong=range(0, 32, 4)), best, *out)
    found = read_json(tmp_path / "diff/diff.json")
    assert found["scores"]["f1"]["difference"] == 17.5 and found["scores"]["f1"]["b_is"] == "better"
    assert (found["better"], found["worse"]) == ([f"best{n}" for n in range(0, 32, 4)], ["best39"])
    page = (tmp_path / "diff/diff.html").read_text()
    assert "40 samples of 10" in printed and page.count("<article>") == 9 and "<script" not in page
    diff(best, tmp_path / "spread", *out)
    assert read_json(tmp_path / "diff/diff.json")["scores"]["f1"]["b_is"] == "worse"
    diff(score("bunched", wrong=range(8)), best, *out)
    assert read_json(tmp_path / "diff/diff.json")["scores"]["f1"]["b_is"] == "not clearly different"
    assert "too few changed to tell" in diff(score("five", wrong=range(0, 20, 4)), score("none", []), *out)
    three = score("three", wrong=range(12), order=range(12)), score("mended", [], order=range(12))
    assert "too few documents to tell" in diff(*three, *out)


def test_earlier_turns_and_the_rules_belong_to_an_evaluation(tmp_path):
    def scored(name, topic, *flags):
        turns = [("user", f"{topic} {{}}?"), ("assistant", "Yes."), ("user", "Sure?"), ("assistant", "Yes.")]
        rows = [{"messages": [{"role": role, "content": text.format(n)} for role, text in turns]} for n in range(3)]
        data = ["--eval-data-path", write_lines(tmp_path / "a.jsonl", rows)]
        Recipe("glm4v_moe")("eval", "--load", "tiny", data, "--max-new-tokens", 1, *flags, "--save", tmp_path / name)
        return tmp_path / name

    first = scored("first", "Cats")
    assert "different samples" in diff(first, scored("dogs", "Dogs"), status=2)
    assert "different rules: --fold-case" in diff(first, scored("folded", "Cats", "--fold-case"), status=2)
    printed = diff(first, scored("prompted", "Cats", "--system", "Be brief."), "--save", tmp_path / "diff")
    assert "3 samples of 3" in printed and '--system is null in A, and "Be brief." in B' in printed


def test_diff_refuses_what_it_cannot_compare(score, tmp_path):
    whole = score("whole", [])
    assert "1 sample(s) are only in" in diff(score("fewer", [], range(39)), whole, status=2)
    assert "different samples or references" in diff(whole, score("relabelled", [], reference="Rome"), status=2)
    assert "from before training" in diff(whole, status=2) and "no such folder" in diff(tmp_path / "gone", status=2)
    (whole / "predictions.jsonl").write_text("{}\n")
    assert "does not go with" in diff(whole, whole, status=2)
    (whole / "sample_scores.json").unlink()
    assert "has no sample_scores.json" in diff(whole, whole, status=2)


def test_the_report_has_its_scores_in_order_and_a_curve_for_every_number(data, tmp_path):
    Recipe("glm4v_moe")(job("glm4v_moe", data), "--eval-interval", 2, "--save", tmp_path)
    page, lines = (tmp_path / "report.html").read_text(), read_lines(tmp_path / "metrics.jsonl")
    assert "<th>before</th><th>step 2</th><th>step 4</th>" in page
    numbers = {name for line in lines for name in line} - {"step", "intervals"}
    curves = re.findall(r'aria-label="(.*) by step"', page)
    assert len(curves) == len(numbers) and {"experts_idle", "Held-out cap_rate"} < {*curves}
    assert '<input type="checkbox" hidden><img' in page and ":checked + img" in page


def test_the_report_is_there_during_the_run_and_the_start_survives_a_move(data, tmp_path):
    glm, flags = Recipe("glm4v_moe"), [job("glm4v_moe", data), "--eval-generate", 3, "--train-url", tmp_path / "bucket"]
    pages, save = [], Run.save_if_due

    def look(run, step):
        pages.append((run.folder / "report.html").read_text())
        return save(run, step)

    with mock.patch.object(Run, "save_if_due", look):
        glm(*flags, "--eval-interval", 2, "--stop-at-step", 3, "--save", tmp_path / "first")
    assert "samples before training" in pages[0] and "samples at step 2" in pages[1] and "step 2 of 4" in pages[1]
    glm(*flags, "--save", tmp_path / "second")
    assert "3 samples of 3" in diff(tmp_path / "second", "--save", tmp_path / "diff")


def test_train_from_python(data, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy = shutil.copytree(ROOT / "recipes/vision_petl", tmp_path / "mine")
    config = (copy / "config.py").read_text()
    (copy / "config.py").write_text(config.replace("    top_k:", "    mine: int = 0\n    top_k:"))
    file = str(data["vision_petl"])
    settings = {"load": "tiny", "data_path": file, "eval_data_path": [file], "train_iters": 2, "device": "cpu"}
    result = tunebook.train(
        "mine", **settings, method=("lora:2",), augment=False, save="a run", num_workers=0, allow_overlap=True
    )
    stored = read_json(tmp_path / "a run/eval.json")
    assert (result.folder, result.intervals, result.scores) == (tmp_path / "a run", stored.pop("intervals"), stored)
    assert "step 2/2" in capsys.readouterr().out

    Recipe("vision_petl")(
        [f"--{name}={file if 'data' in name else value}" for name, value in settings.items()],
        "--no-augment",
        "--allow-overlap",
        "--method",
        "lora:2",
        "--lr",
        1e-9,
        "--save",
        "b",
    )
    printed = diff("a run", "b")
    assert (
        re.search("--lr is .* in A, and 1e-09 in B", printed)
        and "--augment" not in printed
        and "--method" not in printed
    )
    with pytest.raises(tunebook.InputError, match="your copy's folder"):
        tunebook.load(result.folder)
    assert tunebook.load(result.folder, recipe=copy, device="cpu").predict([data["vision_petl"].parent / "0.png"])[0][
        "top"
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data_pth": "a"}, "did you mean data_path"),
        ({"lr": "fast"}, "--lr"),
        ({"shuffle": "maybe"}, "true or false"),
        ({"config": "nope"}, "The presets are"),
        ({"load": "tiny", "data_path": "gone.json", "device": "cpu"}, "^gone.json: no such file"),
    ],
)
def test_train_raises_on_bad_input(settings, message, tmp_path):
    with pytest.raises(tunebook.InputError, match=message):
        tunebook.train("luke_squad", save=tmp_path, **settings)
