"""What a run has recorded stays true."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import read_json, read_lines, steps, write_lines
from tests.safety.hooks import contents
from tunebook.sources import Source, fingerprints


def loss_of(job, model, folder, *flags):
    job.recipe("eval", "--load", model, job.scored, *flags, "--save", folder)
    return read_json(folder / "eval.json")["loss"]


def test_a_run_outlives_changes_to_the_run_under_it(glm, tmp_path):
    first, second, scores = tmp_path / "first", tmp_path / "second", tmp_path / "scores"
    on_top = ["--load", first, "--lora-rank", 2, "--train-iters", 2, *glm.scored]
    glm(first, "--train-iters", 2)
    glm(second, on_top)
    glm(tmp_path / "stopped", on_top, "--stop-at-step", 1)
    alone, loss = shutil.copytree(second / "export", tmp_path / "a/b/alone"), read_json(second / "eval.json")["loss"]

    glm(first, "--lr", 0.03)
    assert loss_of(glm, second, scores) == loss_of(glm, second / "checkpoints/step-2", scores) == pytest.approx(loss)
    assert "--allow-other-base" in glm.recipe.refuses("export", "--load", alone, "--merge", "--save", tmp_path / "out")
    assert abs(loss_of(glm, alone, scores, "--allow-other-base") - loss) > 0.05

    shutil.rmtree(first)
    glm(tmp_path / "stopped", on_top)
    assert steps(tmp_path / "stopped") == steps(second)
    assert loss_of(glm, tmp_path / "stopped", scores) == pytest.approx(loss)


def test_repeating_a_finished_run_changes_no_record(glm, tmp_path):
    run, lora = tmp_path / "run", ["--lora-rank", 2, "--train-iters", 2]
    glm(run, lora)
    before = contents(run / "export"), read_json(run / "args.json")["settings"]
    assert "--lora-alpha was 4.0 and is now 64.0" in glm(run, lora, "--lr", 1e-6, "--lora-alpha", 64, status=2)
    assert "has finished its training with --lr 0.001" in glm(run, lora, "--lr", 1e-6, status=2)
    assert "no effect: --recompute" in glm(run, lora, "--recompute")
    assert read_json(run / "args.json")["settings"] == before[1]
    assert read_json(run / "export/args.json")["settings"].items() <= (before[1] | {"thinking": False}).items()
    assert all(contents(run / "export")[name] == before[0][name] for name in before[0] if name != "args.json")


def test_changes_are_recorded_with_the_step_from_which_they_held(petl, tmp_path):
    run, flags = tmp_path / "run", ["--stop-at-step", 2, "--keep-checkpoints", 0]
    petl(run, flags)
    petl(run, flags, "--lr", 0.5)
    assert read_json(run / "args.json")["changes"] == [{"from_step": 3, "settings": {"lr": [1e-3, 0.5]}}]
    shutil.rmtree(run / "checkpoints/step-6")
    petl(run, flags, "--weight-decay", 0)
    changes = read_json(run / "export/args.json")["changes"]
    assert changes == [{"from_step": 3, "settings": {"weight_decay": [1e-4, 0]}}]


def test_old_scores_never_sit_beside_a_newer_export(glm, tmp_path):
    run, bucket = tmp_path / "run", ["--train-url", tmp_path / "bucket"]
    glm(run, glm.scored, bucket, "--train-iters", 2, "--save-interval", 1)
    glm.recipe("export", "--load", run)
    assert (run / "eval.json").exists() and (tmp_path / "bucket/eval.json").exists()
    early = shutil.copytree(run, tmp_path / "early")
    glm.recipe("export", "--load", early / "checkpoints/step-1", "--save", early / "export")
    glm(run, bucket, "--train-iters", 3)
    for folder in (early, run, tmp_path / "bucket"):
        assert not (folder / "eval.json").exists() and not (folder / "predictions.jsonl").exists()


def test_the_best_step_is_chosen_on_one_evaluation_set(glm, tmp_path):
    """The first set is easier, so its scores would win."""
    run, flags = tmp_path / "run", ["--eval-interval", 1, "--export-best", "loss", "--lr", 0.01, "--train-iters", 5]
    hard = write_lines(tmp_path / "hard.jsonl", [{"query": "Which?", "response": "QZXJ#@!KV"}])
    glm(run, flags, glm.scored, "--stop-at-step", 3)
    assert "other evaluation data" in glm(run, flags, "--eval-data-path", hard)
    lines = [line for line in read_lines(run / "metrics.jsonl") if "eval/loss" in line]
    best = min((line for line in lines if line.get("eval_set") == 1), key=lambda line: line["eval/loss"])
    assert min(line["eval/loss"] for line in lines) < best["eval/loss"]
    assert read_json(run / "export/args.json")["exported_step"] == best["step"]
    assert read_json(run / "eval.json")["loss"] == pytest.approx(best["eval/loss"])


def test_a_tracker_that_drops_earlier_steps_gets_the_final_scores(glm, tmp_path, monkeypatch):
    seen = []

    def log(values, step):
        assert all(step >= earlier for earlier, _ in seen)
        seen.append((step, values))

    tracker = SimpleNamespace(log=log, finish=lambda: None)
    monkeypatch.setattr("tunebook.training.run.start_trackers", lambda *_: [tracker])
    glm(tmp_path / "run", glm.scored, "--eval-interval", 1, "--export-best", "exact_match", "--train-iters", 3)
    assert seen[-1][1]["final/step"] == 1
    assert seen[-1][1]["final/loss"] == read_json(tmp_path / "run/eval.json")["loss"]


@pytest.mark.parametrize("whole_file_bytes", [2**30, 0])
def test_a_fingerprint_covers_every_tensor(tmp_path, monkeypatch, whole_file_bytes):
    monkeypatch.setattr(fingerprints, "WHOLE_FILE_BYTES", whole_file_bytes)
    source, found = Source("model", tmp_path), []
    weights = {"a": torch.zeros(10_000_003), "b": torch.zeros(64), "c": torch.zeros(70_000), "d": torch.zeros(10**7)}
    for name, place in (("a", slice(0)), ("b", 31), ("c", -1), ("d", slice(4_000_000, 6_000_000))):
        weights[name][place] = 1
        save_file(weights, tmp_path / "model.safetensors")
        found.append((source.fingerprint(), source._digest(fingerprints.released_digest)))
        assert all(map(source.has_fingerprint, found[-1]))
    new, released = zip(*found, strict=True)
    assert len(set(new)) == 4 and released[0] == released[1]


def test_escapes_in_data_do_not_reach_the_terminal(glm, tmp_path):
    name = "\x1b]0;title\x07\x9b2J\r"
    rows = [{"id": name, "query": name, "response": "b"}, {"query": "<image>", "response": "b", "images": [name]}]
    data = write_lines(tmp_path / "a.jsonl", rows)
    printed = glm.recipe.refuses("check", "--load", "tiny", "--data-path", data)
    printed += glm(tmp_path / "run", "--eval-data-path", data, "--on-bad-row", "skip", "--train-iters", 1)
    printed += (tmp_path / "run/train.log").read_bytes().decode()
    assert "\\x1b]0;title" in printed and not {*"\x1b\x07\x9b\r"} & {*printed}
    assert read_lines(tmp_path / "run/predictions.jsonl")[0]["id"] == name


@pytest.mark.parametrize("depth", [400, 2000])
@pytest.mark.parametrize("form", ["{row}\n", "[\n{row}]"])
def test_deeply_nested_json_gets_a_message(glm, tmp_path, depth, form):
    row = json.dumps({"query": "a", "response": "b", "tools": None}).replace("null", "[" * depth + "]" * depth)
    (tmp_path / "deep.json").write_text(form.format(row=row))
    assert "levels deep" in glm.recipe.refuses("check", "--load", "tiny", "--data-path", tmp_path / "deep.json")
