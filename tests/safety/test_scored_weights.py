"""A score belongs to the weights beside it, and a kept result is what a fresh run gives."""

import math
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers import changed_tensors, edit_json, noise, read_json, read_lines, tensors, write_lines
from tests.safety.hooks import saved_steps
from tunebook import RunConfig
from tunebook.data import Reader, find_media, media_digest, near_duplicates, open_training, survey
from tunebook.recipes.glm4v_moe import trainer
from tunebook.recipes.glm4v_moe.model.tiny import write_tiny
from tunebook.weights.rounding import round_stochastically

NO_SCORES = "No scores are recorded"


@pytest.fixture(scope="module")
def bf16_base(tmp_path_factory):
    write_tiny(folder := tmp_path_factory.mktemp("bf16"))
    weights = {name: value.bfloat16() for name, value in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def loss_of(job, model, folder):
    job.recipe("eval", "--load", model, job.scored, "--save", folder)
    return read_json(folder / "eval.json")["loss"]


def card_of(folder):
    return (folder / "README.md").read_text()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_the_mean_and_what_needs_none(dtype):
    start = torch.tensor([1.0, -0.75, 300.0]).repeat(100_000, 1)
    moved = start * (1 + torch.finfo(dtype).eps / 16)
    assert torch.equal(moved.to(dtype).float(), start)
    rounded = round_stochastically(moved, dtype, 1)
    torch.testing.assert_close((rounded.float() - start).mean(0), (moved - start)[0], rtol=0.05, atol=0)
    assert len(rounded.unique()) == 6 and torch.equal(rounded, round_stochastically(moved, dtype, 1))
    assert not torch.equal(rounded, round_stochastically(moved, dtype, 2))
    exact = torch.tensor([0.0, -0.0, 1e-7, 3.14, -math.inf]).to(dtype)
    assert torch.equal(round_stochastically(exact.float(), dtype, 1).view(torch.int16), exact.view(torch.int16))


@pytest.mark.parametrize(
    "tuning", [["--lr", 1e-5], ["--lr", 1e-4, "--lora-rank", 2, "--merge"]], ids=["full", "merged"]
)
def test_a_bf16_export_keeps_the_gain_and_has_the_scores_of_its_run(glm, bf16_base, tmp_path, tuning):
    run, out = tmp_path / "run", tmp_path / "out"
    glm(run, "--load", bf16_base, tuning, glm.scored, "--eval-first", "--train-iters", 10, "--lr-schedule", "constant")
    before, scored = (read_json(folder / "eval.json")["loss"] for folder in (run / "before-training", run))
    trained = loss_of(glm, run / "checkpoints/step-10", out)
    assert before - scored > 0.8 * (before - trained) > 0
    assert loss_of(glm, run / "export", out) == pytest.approx(scored, abs=1e-6) != pytest.approx(trained, abs=1e-6)
    assert {value.dtype for value in tensors(run / "export").values()} == {torch.bfloat16}

    again = ["export", "--load", run / "checkpoints/step-10", *tuning[4:], "--save", tmp_path / "again"]
    glm.recipe(again, "--max-shard-gib", 0.0002)
    assert not changed_tensors(run / "export", tmp_path / "again") and f"{scored:.4g}" in card_of(tmp_path / "again")
    edit_json(run / "args.json", lambda args: args.pop("export_was_scored"))  # as earlier versions left it
    glm.recipe(again)
    assert NO_SCORES in card_of(tmp_path / "again")


def test_ranks_score_the_export_too(glm, bf16_base, tmp_path):
    flags = [
        "--load",
        bf16_base,
        "--lora-rank",
        2,
        "--merge",
        "--train-part",
        "lm_head",
        "--train-iters",
        2,
        *glm.scored,
    ]
    glm.recipe.on_ranks(2, glm.on_two_ranks(tmp_path / "run", flags, "--ep-size", 2))
    scored = read_json(tmp_path / "run/eval.json")["loss"]
    assert loss_of(glm, tmp_path / "run/export", tmp_path / "out") == pytest.approx(scored, abs=1e-5)


def test_a_merged_model_shows_no_scores_of_other_weights(glm, tmp_path):
    run, flags = tmp_path / "run", ["--lora-rank", 2, "--quantize", "nf4", "--train-iters", 1, *glm.scored]
    glm(run, flags)
    glm.recipe("export", "--load", run, "--merge")
    assert "with the base model in 4 bits" in card_of(run / "export") and NO_SCORES in card_of(run / "merged")
    assert "`eval --load" in glm(run, flags, "--merge")
    assert NO_SCORES in card_of(run / "export") and not (run / "eval.json").exists()


@pytest.mark.parametrize(("name", "score"), [("glm4v_moe", "iou"), ("deepseek_ocr2", "teds")])
def test_a_score_that_the_data_cannot_give_stops_before_training(jobs, tmp_path, name, score):
    job = jobs(name)
    printed = job(tmp_path / "run", job.scored, "--export-best", score, status=2)
    assert "give no such score, only loss" in printed and not read_lines(tmp_path / "run/metrics.jsonl")


@pytest.mark.parametrize(("losses", "best"), [([9, math.nan, 3, 2, 4, 2], 3), ([9, *[math.nan] * 4], None)])
def test_nan_is_never_the_best(glm, tmp_path, monkeypatch, losses, best):
    evaluate, values = trainer.evaluate, iter(losses)

    def with_next_loss(*arguments, **options):
        evaluation = evaluate(*arguments, **options)
        return replace(evaluation, scores=evaluation.scores | {"loss": next(values)})

    monkeypatch.setattr(trainer, "evaluate", with_next_loss)
    printed = glm(tmp_path / "run", glm.scored, "--export-best", "loss", "--train-iters", 4, status=int(not best))
    if best:
        assert read_json(tmp_path / "run/export/args.json")["exported_step"] == best
        assert "chosen for its `loss` on the same samples" in card_of(tmp_path / "run/export")
    else:
        assert "no step has a finite loss" in printed and saved_steps(tmp_path / "run") == [4]


def test_a_stop_adds_no_step_to_choose_from(glm, tmp_path):
    flags = [*glm.scored, "--export-best", "loss", "--eval-interval", 2, "--train-iters", 4, "--no-eval-first"]
    glm(tmp_path / "run", flags, "--stop-at-step", 1)
    glm(tmp_path / "run", flags)
    assert [line["step"] for line in read_lines(tmp_path / "run/metrics.jsonl") if "eval/loss" in line] == [2, 4]


def test_export_best_that_comes_too_late_stops_before_training(glm, tmp_path):
    run, flags = tmp_path / "run", [*glm.scored, "--eval-interval", 1, "--save-interval", 1, "--keep-checkpoints", 1]
    glm(run, flags, "--stop-at-step", 2)
    assert "its checkpoint is gone" in glm(run, flags, "--export-best", "exact_match", status=2)
    assert saved_steps(run) == [2]


def test_kept_pages_are_not_used_after_the_adapter_or_the_processor_changed(jobs, tmp_path):
    ocr, run = jobs("deepseek_ocr2"), tmp_path / "run"
    ocr(run, "--train-iters", 1)
    reading = ["predict", "--load", run, "--images", tmp_path / "data/0.png", "--save", tmp_path / "out"]
    assert ["have been read before" in ocr.recipe.refuses(reading) for _ in range(2)] == [False, True]
    edit_json(run / "export/adapter_config.json", lambda adapter: adapter.update(lora_alpha=400))
    assert "have been read before" not in ocr.recipe.refuses(reading)
    edit_json(run / "tiny-base/processor_config.json", lambda own: own["image_processor"].update(image_std=[1, 1, 1]))
    assert "have been read before" not in ocr.recipe.refuses(reading)
    assert "the processor or the adapter's config differs" in ocr(run, "--train-iters", 2, status=2)


def test_images_that_were_overwritten_in_place_are_checked_again(tmp_path, monkeypatch):
    for module in (survey, near_duplicates):
        monkeypatch.setattr(module, "CACHED_FROM_ROWS", 1)
    pictures, parsed = [noise(tmp_path / f"{n}.png", 8, 8, n) for n in range(40)], []
    config = RunConfig(
        data_path=write_lines(tmp_path / "a.jsonl", [{"image": p.name} for p in pictures]), val_ratio=0.3
    )
    reader = Reader(
        parse=lambda row: parsed.append(1) or find_media(row.take("image"), row.folder), shares=lambda p: [p]
    )
    open_training(config, reader)
    parsed.clear()
    open_training(config, reader)
    assert not parsed
    for original, twin in zip(pictures[:20], pictures[20:], strict=True):
        twin.write_bytes(original.read_bytes())
    training, held_out = ({media_digest(each[n]) for n in range(len(each))} for each in open_training(config, reader))
    assert held_out and not training & held_out


def test_the_reference_scores_a_replaced_image_again(glm, tmp_path):
    rows = [{**row, "chosen": row.pop("response"), "rejected": "no"} for row in read_lines(glm.data)]
    pairs = write_lines(
        glm.data.with_name("pairs.jsonl"), [{k: v for k, v in r.items() if k != "response"} for r in rows]
    )
    flags = ["--data-path", pairs, "--objective", "dpo"]
    assert "scoring 6 pair(s)" in glm(tmp_path / "run", flags, "--stop-at-step", 1)
    shutil.copy(glm.data.with_name("0.png"), glm.data.with_name("5.png"))
    assert "scoring 1 pair(s)" in glm(tmp_path / "run", flags, "--stop-at-step", 2)


def test_windows_for_evaluation_do_not_serve_training(jobs, tmp_path):
    """Only training looks for an answer that comes without its offset."""
    luke = jobs("luke_squad")
    rows = write_lines(tmp_path / "a.jsonl", [{"question": "Where?", "context": "It left Oslo.", "answer": "Oslo"}])
    luke.recipe("check", "--load", "tiny", "--eval-data-path", rows)
    assert "⟦Oslo⟧" in luke.recipe("check", "--load", "tiny", "--data-path", rows)
