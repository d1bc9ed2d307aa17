"""No verb overwrites or deletes a file that it did not write."""

import shutil
from pathlib import Path
from unittest import mock

import pytest

from tests.helpers import changed_tensors, read_json, write_lines
from tests.safety.hooks import contents, plant, saved_steps


def test_scores_never_replace_a_data_set(glm, petl, tmp_path):
    folder = glm.data.parent
    for job, name in ((glm, "eval.json"), (petl, "confusion.json")):
        job(run := tmp_path / job.recipe.name, "--train-iters", 1)
        shutil.copy(job.data, folder / name)
        before = contents(folder)
        printed = job.recipe.refuses("eval", "--load", run, "--eval-data-path", folder / name, "--save", folder)
        assert f"{name}, which tunebook did not write" in printed and contents(folder) == before
        (folder / name).unlink()


def test_results_replace_only_unedited_results(petl, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    petl(run, petl.scored)
    before = contents(run)
    evaluate, predict = ["eval", "--load", run, *petl.scored], ["predict", "--load", run, "--data-path", petl.data]
    for verb in (evaluate, predict):
        assert "is a run" in petl.recipe.refuses(verb, "--save", run)
    assert contents(run) == before

    intact = plant(out, "notes.txt")
    petl.recipe(evaluate, "--save", out)
    (out / ".tunebook-results").unlink()  # as the release left it
    for verb in (evaluate, predict, predict):
        petl.recipe(verb, "--save", out)
    assert intact() and {path.name for path in out.glob("[!.]*")} == {"notes.txt", "predictions.jsonl"}
    write_lines(out / "predictions.jsonl", [{"id": "1", "prediction": "corrected", "reference": "a"}])
    assert "edited since" in petl.recipe.refuses(predict, "--save", out)


def test_a_plan_replaces_only_a_plan(glm, tmp_path):
    plan, intact = ["plan", "--load", "tiny", "--world-size", 1, "--device-memory-gib", 1], plant(tmp_path, "plan.json")
    assert "is not a plan" in glm.recipe.refuses(plan, "--save", tmp_path) and intact()


def test_exporting_again_and_pruning_leave_the_users_files(glm, tmp_path):
    run = tmp_path / "run"
    glm(run, "--train-iters", 2, "--max-shard-gib", 0.0005)
    assert len(list(run.glob("export/model-*.safetensors"))) > 1
    names = "export/README.md", "export/.git/HEAD", "export/extra.safetensors", "checkpoints/best/model.bin"
    intact = plant(run, *names, "checkpoints/step-2/notes", "checkpoints/step-4/notes", "checkpoints/step-99/notes")
    glm(run, "--save-interval", 1)
    glm(run)
    glm.recipe("export", "--load", run)
    assert intact() and saved_steps(run) == [5, 6] and not list(run.glob("export/model-*"))
    assert [path.name for path in (run / "checkpoints/step-2").iterdir()] == ["notes"]


def test_an_export_refuses_a_name_that_the_user_has_taken(glm, tmp_path):
    glm(tmp_path / "run", "--lora-rank", 2, "--train-iters", 1)
    glm.recipe("export", "--load", tmp_path / "run", "--save", tmp_path / "out")
    plant(tmp_path / "out", "config.json")
    before = contents(tmp_path / "out")
    printed = glm.recipe.refuses("export", "--load", tmp_path / "run", "--merge", "--save", tmp_path / "out")
    assert "config.json" in printed and contents(tmp_path / "out") == before


def test_an_export_that_is_cut_short_does_not_load_and_is_mended_by_repeating(glm, tmp_path):
    run, replace = tmp_path / "run", Path.replace
    glm(run, "--train-iters", 2)
    shutil.copytree(run / "export", tmp_path / "whole")

    def fail_at_config(path, target):
        if Path(target) == run / "export/config.json":
            raise OSError(5, "Input/output error")
        return replace(path, target)

    with mock.patch.object(Path, "replace", fail_at_config):
        glm(run, "--train-iters", 2, status=1)
    assert "was cut short" in glm.recipe.refuses("eval", "--load", run / "export", glm.scored, "--save", tmp_path / "a")
    glm.recipe("export", "--load", run)
    assert not changed_tensors(run / "export", tmp_path / "whole")
    assert "unfinished" not in read_json(run / "export/args.json")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_an_export_never_overwrites_in_a_bucket(glm, tmp_path, name):
    glm(tmp_path / "run", "--train-iters", 1)
    plant(tmp_path / "bucket", name)
    before = contents(tmp_path / "bucket")
    export = ["export", "--load", tmp_path / "run", "--save", tmp_path / "out", "--train-url"]
    assert name in glm.recipe.refuses(export, tmp_path / "bucket") and contents(tmp_path / "bucket") == before

    intact = plant(tmp_path / "other", "README.md")
    glm.recipe(export, tmp_path / "other", "--max-shard-gib", 0.0005)
    plant(tmp_path / "out", "README.md")
    (tmp_path / "out/README.md").write_text("another")
    assert "README.md, which stay" in glm.recipe(export, tmp_path / "other")
    assert intact() and not changed_tensors(tmp_path / "other", tmp_path / "run/export")
    assert [path.name for path in (tmp_path / "other").glob("model*")] == ["model.safetensors"]
