import shlex

import pytest

from tests.glm4v_moe import stock
from tests.helpers import predictions, read_json, read_lines, write_lines


@pytest.fixture(scope="module")
def demo(glm, tmp_path_factory):
    """Through run.sh, from another directory."""
    folder = tmp_path_factory.mktemp("elsewhere")
    return folder / "runs/glm4v_moe-demo", glm.shell("--num-workers", 1, cwd=folder)


def test_demo_learns_and_fills_the_run_folder(demo):
    run, printed = demo
    assert read_json(run / "eval.json")["exact_match"] >= 90
    assert read_json(run / "args.json")["format_version"] == 1
    assert read_json(run / "parameters.json")["groups"]["vision_encoder"]["trainable"] == 0
    assert len(predictions(run)) == read_json(run / "eval.json")["samples"] == 128
    lines = read_lines(run / "metrics.jsonl")
    assert lines[0]["step"] == 0 and lines[0]["eval/exact_match"] < 10
    assert {"loss", "lr", "grad_norm", "samples_per_s", "tokens_per_s", "peak_memory_gib"} <= lines[1].keys()
    assert "step 400/400" in (run / "train.log").read_text() and "(reference: " in printed


def test_the_suggested_command_works(glm, demo, monkeypatch):
    run, printed = demo
    monkeypatch.chdir(run.parent.parent)
    glm(shlex.split(printed.splitlines()[-1])[2:])
    assert predictions(run.parent / "glm4v_moe-predict")[0] in ("red", "green", "blue", "yellow")


def test_swapped_pictures_bring_it_down_to_chance(glm, demo, tmp_path):
    run, _ = demo
    rows = read_lines(run / "demo-data/test.jsonl")
    swapped = write_lines(
        tmp_path / "swapped.jsonl", [row | {"images": rows[n - 1]["images"]} for n, row in enumerate(rows)]
    )
    glm("eval", "--load", run, "--eval-data-path", swapped, "--data-dir", run / "demo-data", "--save", tmp_path)
    assert read_json(tmp_path / "eval.json")["exact_match"] == pytest.approx(25, abs=12)


def test_plain_transformers_gives_the_same_answers(demo):
    run, _ = demo
    model, processor = stock.load(run / "export")
    rows = read_lines(run / "demo-data/test.jsonl")[:32]
    assert [stock.answer(model, processor, row, run / "demo-data", 24) for row in rows] == predictions(run)[:32]
