"""What the release wrote opens today, and its recipes run unchanged on today's core. The release is the reference."""

import shutil
import sys

import pytest
import torch

from tests.helpers import Recipe, assert_same_training, command_line, predictions, read_json, tensors
from tunebook.core.cli.command import import_recipe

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
    assert "resuming after step 2" in Recipe(JOBS[name][0])(job(name), "--save", run)
    assert_same_result(run, written / name)


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("part", [".", "checkpoints/step-4"])
def test_a_released_run_gets_its_own_scores(written, data, tmp_path, name, part):
    recipe = JOBS[name][0]
    Recipe(recipe)("eval", "--load", written / name / part, "--eval-data-path", data[recipe], "--save", tmp_path)
    scores, expected = read_json(tmp_path / "eval.json"), read_json(written / name / "eval.json")
    assert {score: scores[score] for score in expected} == pytest.approx(expected, abs=1e-5)
    assert predictions(tmp_path) == predictions(written / name)


@pytest.mark.parametrize(("name", "result"), [*((n, "export") for n in JOBS), *((n, "merged") for n in MERGEABLE)])
def test_a_released_checkpoint_exports_and_merges_as_it_did(written, tmp_path, name, result):
    flags = ["--load", written / name / "checkpoints/step-4", "--save", tmp_path, *["--merge"] * (result == "merged")]
    Recipe(JOBS[name][0])("export", flags)
    torch.testing.assert_close(tensors(tmp_path), tensors(written / name / result), atol=0, rtol=0)


@pytest.fixture
def released_recipe(release):
    """Runs a recipe folder of the release in this process, as a user's copy of it."""

    def run(recipe, *arguments):
        module = import_recipe(release / "recipes" / recipe)
        assert module.__file__.startswith(str(release))
        assert module.main(command_line(arguments)) == 0

    yield run
    for name in [name for name in sys.modules if name.startswith("tunebook_recipe_copy")]:
        del sys.modules[name]


@pytest.mark.parametrize("name", JOBS)
def test_a_released_recipe_runs_each_verb_on_todays_core(released_recipe, written, job, data, tmp_path, name):
    recipe, run = JOBS[name][0], tmp_path / "run"
    released_recipe(recipe, "check", job(name))
    released_recipe(recipe, job(name), "--stop-at-step", 1, "--save", run)
    released_recipe(recipe, job(name), "--save", run)
    assert_same_result(run, written / name)
    for verb, option in (("eval", "--eval-data-path"), ("predict", "--data-path")):
        released_recipe(recipe, verb, "--load", run, option, data[recipe], "--save", tmp_path / verb)
        assert predictions(tmp_path / verb) == predictions(written / name)
    if name in MERGEABLE:
        released_recipe(recipe, "export", "--load", run, "--merge")
        torch.testing.assert_close(tensors(run / "merged"), tensors(written / name / "merged"), atol=5e-4, rtol=0)
    if recipe in ("glm4v_moe", "deepseek_ocr2"):
        released_recipe(recipe, "plan", job(name), "--world-size", 2, "--device-memory-gib", 1, "--save", tmp_path)
        assert read_json(tmp_path / "plan.json")["trainable"] == read_json(run / "parameters.json")["trainable"]


@pytest.mark.scale
@pytest.mark.parametrize("name", JOBS)
def test_a_released_recipe_runs_on_two_ranks(release, run_release, job, tmp_path, name):
    recipe = JOBS[name][0]
    run_release([(recipe, [job(name), "--save", tmp_path / "then"])], ranks=2)
    script = release / "recipes" / recipe / "run.sh"
    Recipe(recipe).shell(job(name), "--save", tmp_path / "now", script=script, NPROC_PER_NODE=2)
    assert read_json(tmp_path / "now/args.json")["world_size"] == 2
    assert_same_result(tmp_path / "now", tmp_path / "then")


@pytest.mark.scale
def test_the_released_comparison_runs(released_recipe, written, job, tmp_path):
    released_recipe("vision_petl", "compare", job("petl"), "--save", tmp_path)
    assert_same_result(tmp_path / "lora", written / "petl")
