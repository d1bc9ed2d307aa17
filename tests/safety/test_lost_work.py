"""Under default settings no work is lost, and nothing that is cut off passes for whole."""

import json
import math
import os
import shutil
from unittest import mock

import pytest

from tests.helpers import Recipe, noise, predictions, read_json, read_lines, steps
from tests.safety.hooks import after_step, contents, saved_steps
from tunebook.core.files import json_line, json_text
from tunebook.training.checkpoints import clock as save_clock

OCR = Recipe("deepseek_ocr2")


def test_the_clock_asks_for_a_fiftieth_of_the_time(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(save_clock, "monotonic", lambda: now[0])
    for cost, saves in ((0.01, 1200), (10, 70), (300, 3)):
        now[0] = 0.0
        clock, count = save_clock.SaveClock(0), 0
        while now[0] < 36_000:
            now[0] += 1
            if clock.is_due():
                now[0], count = now[0] + cost, count + 1
                clock.saved(cost)
        assert count == pytest.approx(saves, abs=1)


@pytest.mark.parametrize("interval", [0, 2, 500])
def test_a_killed_job_keeps_what_the_clock_saved(petl, tmp_path, interval):
    run, bucket, seen = tmp_path / "run", tmp_path / "bucket", tmp_path / "killed"
    flags = ["--save-interval", interval, "--save-mode", "sync", "--train-iters", 7]
    with (
        mock.patch.object(save_clock.SaveClock, "is_due", lambda _: True),
        after_step(6, lambda: shutil.copytree(run, seen)),
    ):
        petl(run, flags, "--train-url", bucket)
    assert saved_steps(seen) == {0: [], 2: [2, 4, 5], 500: [5]}[interval]
    assert saved_steps(run) == saved_steps(bucket) == ([6, 7] if interval == 2 else [7])
    if interval:
        assert "resuming after step 5" in petl(seen, flags)
        assert steps(seen) == steps(run) and saved_steps(seen) == saved_steps(run)


def test_results_without_save_never_replace_others(glm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    predict, first = ["predict", "--load", "tiny", "--max-new-tokens", 2], tmp_path / "runs/glm4v_moe-predict"
    glm.recipe.refuses(predict, "--data-path", "absent.jsonl")
    glm.recipe(predict, "--data-path", glm.data)
    printed = glm.recipe(predict, "--question", "Which?")
    assert "runs/glm4v_moe-predict-2/predictions.jsonl" in printed and "(cut off by --max-new-tokens)" in printed
    assert [len(predictions(folder)) for folder in sorted(first.parent.iterdir())] == [6, 1]


def test_markdown_of_another_document_stays_and_a_cut_page_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    january, february = (noise(tmp_path / month / "scan1.png", 60, 60, n) for n, month in enumerate(("jan", "feb")))
    reading, out = (
        ["predict", "--load", "tiny", "--max-new-tokens", 2, "--images"],
        tmp_path / "runs/deepseek_ocr2-predict",
    )
    assert "1 page(s) were cut off at --max-new-tokens 2" in OCR.refuses(reading, january)
    assert "This page is cut off here" in (out / "scan1.md").read_text()
    before = contents(out)
    assert "predict-2" in OCR.refuses(reading, february)
    assert (
        "the Markdown of other documents" in OCR.refuses(reading, february, "--save", out) and contents(out) == before
    )
    assert "have been read before" in OCR.refuses(reading, january)
    assert "have been read before" in OCR.refuses(reading, january.rename(tmp_path / "scan1.png"), "--save", out)


def test_file_names_need_not_be_utf8(petl, tmp_path):
    for n in range(6):
        noise(tmp_path / "photos" / "ab"[n % 2] / os.fsdecode(b"caf\xe9%d.png" % n), 40, 40, n)
    petl(tmp_path / "run", "--data-path", tmp_path / "photos", "--train-iters", 2, "--stop-at-step", 1)
    petl(tmp_path / "run", "--data-path", tmp_path / "photos", "--train-iters", 2)
    petl.recipe("predict", "--load", tmp_path / "run", "--images", tmp_path / "photos", "--save", tmp_path / "out")
    assert all(os.path.isfile(row["id"]) for row in read_lines(tmp_path / "out/predictions.jsonl"))  # noqa: PTH113
    assert read_json(tmp_path / "run/eval.json")["samples"] == 2


@pytest.mark.parametrize("write", [json_line, json_text])
def test_json_has_no_nan_at_any_depth(write):
    text = write({"a": [1.0, math.nan, {"b": (math.inf, [-math.inf])}]})
    assert json.loads(text, parse_constant=pytest.fail) == {"a": [1.0, None, {"b": [None, [None]]}]}


def test_an_interrupted_download_is_called_that(glm, hub, tmp_path):
    glm(tmp_path / "run", "--train-iters", 1, "--max-shard-gib", 0.0005)
    hub.publish("me/tuned", tmp_path / "run/export")
    last = max(path.name for path in (tmp_path / "run/export").glob("model-*"))
    asking, plain = ["predict", "--load", "me/tuned", "--question", "a", "--save", tmp_path / "out"], hub.resolve
    hub.app.view_functions["resolve"] = lambda **at: ("", 400) if at["file"] == last else plain(**at)
    for hub.is_down in (False, True):
        shutil.rmtree(tmp_path / "cache/hubs", ignore_errors=True)
        printed = glm.recipe.refuses(asking)
        assert f"the cache lacks {last}. The same command fetches the rest" in printed and "damaged" not in printed
    hub.app.view_functions["resolve"], hub.is_down = plain, False
    assert "computing on cpu in float32" in glm.recipe(asking)
