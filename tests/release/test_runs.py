"""What each release wrote opens today. The release is the reference."""

import shutil

import pytest
import torch

import tunebook
from tests.helpers import Recipe, assert_same_training, edit_json, predictions, read_json, tensors

SHORT_ANSWERS = ["--max-new-tokens", 4]
JOBS = {
    "full": ("glm4v_moe", SHORT_ANSWERS),
    "lora": ("glm4v_moe", [*SHORT_ANSWERS, "--lora-rank", 2, "--recompute"]),
    "ocr": ("deepseek_ocr2", [*SHORT_ANSWERS, "--lora-rank", 2, "--cache-vision"]),
    "luke": ("luke_squad", ["--dropout", 0]),
    "petl": ("vision_petl", ["--method", "lora"]),
}
MERGEABLE = ("lora", "ocr", "petl")


@pytest.fixture(scope="module")
def job(data):
    def flags(name):
        recipe, own = JOBS[name]
        common = ["--load", "tiny", "--data-path", data[recipe], "--eval-data-path", data[recipe], "--no-eval-first"]
        return [*common, "--train-iters", 4, "--global-batch-size", 4, "--lr", 1e-3, *own]

    return flags


@pytest.fixture(scope="module")
def written(run_release, job, tmp_path_factory):
    """By the release: each job whole and stopped halfway, the merged models, and a job stopped on two ranks."""
    folder, stop = tmp_path_factory.mktemp("written"), ["--stop-at-step", 2, "--save"]
    lines = [(recipe, [job(name), "--save", folder / name]) for name, (recipe, _) in JOBS.items()]
    lines += [(recipe, [job(name), stop, folder / f"{name}-stopped"]) for name, (recipe, _) in JOBS.items()]
    lines += [(JOBS[name][0], ["export", "--load", folder / name, "--merge"]) for name in MERGEABLE]
    run_release(lines)
    run_release([("glm4v_moe", [job("full"), "--ep-size", 2, stop, folder / "full-on-two-ranks"])], ranks=2)
    return folder


def assert_same_result(run, reference):
    assert_same_training(run, reference)
    assert predictions(run) == predictions(reference)
    torch.testing.assert_close(tensors(run / "export"), tensors(reference / "export"), atol=5e-4, rtol=0)


@pytest.mark.parametrize("stopped", [*(f"{name}-stopped" for name in JOBS), "full-on-two-ranks"])
def test_a_released_run_resumes(written, job, tmp_path, stopped):
    name, run = stopped.partition("-")[0], shutil.copytree(written / stopped, tmp_path / "run")
    printed = Recipe(JOBS[name][0])(job(name), "--save", run)
    assert "resuming after step 2" in printed and read_json(run / "args.json")["eval_set"] == 0
    assert_same_result(run, written / name)


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("part", [".", "checkpoints/step-4"])
def test_a_released_run_gets_its_own_scores(written, data, tmp_path, name, part):
    recipe = JOBS[name][0]
    Recipe(recipe)("eval", "--load", written / name / part, "--eval-data-path", data[recipe], "--save", tmp_path)
    scores, expected = read_json(tmp_path / "eval.json"), read_json(written / name / "eval.json")
    for score, interval in expected.pop("intervals", {}).items():
        low, high = scores["intervals"][score]  # The release's were too narrow.
        assert low <= interval[0] + 1e-5 and interval[1] - 1e-5 <= high
    assert {score: scores[score] for score in expected} == pytest.approx(expected, abs=1e-5)
    assert predictions(tmp_path) == predictions(written / name)


@pytest.mark.parametrize(("name", "result"), [*((n, "export") for n in JOBS), *((n, "merged") for n in MERGEABLE)])
def test_a_released_checkpoint_exports_and_merges_as_it_did(written, tmp_path, name, result):
    flags = ["--load", written / name / "checkpoints/step-4", "--save", tmp_path, *["--merge"] * (result == "merged")]
    Recipe(JOBS[name][0])("export", flags)
    torch.testing.assert_close(tensors(tmp_path), tensors(written / name / result), atol=0, rtol=0)


def test_python_finds_the_recipe_of_a_released_run(written, data):
    model = tunebook.load(written / "petl", device="cpu")
    assert model.predict(data["vision_petl"].with_name("0.png"))["prediction"] == predictions(written / "petl")[0]


def test_a_released_run_keeps_its_settings_whatever_the_defaults_are(written, job, tmp_path):
    run, flags = shutil.copytree(written / "luke-stopped", tmp_path / "run"), job("luke")
    if (run / "data-rows.json").exists():
        edit_json(run / "data-rows.json", lambda memory: memory.update(a_key_that_has_gone=True))
    assert "--dropout stays 0" in Recipe("luke_squad")(flags[: flags.index("--dropout")], "--save", run)
    assert_same_result(run, written / "luke")


def test_a_released_run_whose_rows_are_read_otherwise_says_how_to_go_on(written, job, tmp_path):
    run, petl = shutil.copytree(written / "petl-stopped", tmp_path / "run"), Recipe("vision_petl")
    edit_json(run / "args.json", lambda args: args["identity"].update({"training data": "other rows"}))
    assert "give it as --load and name a new --save" in petl.refuses(job("petl"), "--save", run)
    (tmp_path / "bad.jsonl").write_text("{}")
    assert "give it as --load" in petl.refuses(job("petl"), "--data-path", tmp_path / "bad.jsonl", "--save", run)
    petl(job("petl"), "--load", run, "--save", tmp_path / "next")
