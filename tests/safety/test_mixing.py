"""Several sources, in every recipe."""

import shutil

import pytest
from PIL import Image

from tests.helpers import assert_same_training, figures, read_json, read_lines, steps, write_lines
from tests.safety.conftest import OWN_FLAGS


def halves(job):
    rows = read_lines(job.data)
    return [write_lines(job.data.with_name(f"{name}.jsonl"), part) for name, part in (("a", rows[:2]), ("b", rows[2:]))]


@pytest.mark.parametrize("name", OWN_FLAGS)
def test_each_source_has_the_loss_and_the_scores_that_it_has_alone(jobs, tmp_path, name):
    """No weight moves at a rate of 0."""
    job = jobs(name)
    still = ["--lr", 0, "--train-iters", 1, "--global-batch-size", 6]
    still += {"luke_squad": ["--dropout", 0], "vision_petl": ["--no-augment", "--head-lr", 0]}.get(name, [])
    both = halves(job)
    printed = job(tmp_path / "both", still, "--data-path", both, "--eval-data-path", both)
    line, scores = read_lines(tmp_path / "both/metrics.jsonl")[0], read_json(tmp_path / "both/eval.json")
    assert "a: 2 samples, 33.3% of an epoch" in printed and line["share/b"] == pytest.approx(100 * 4 / 6)
    assert "33.3" in (tmp_path / "both/report.html").read_text()

    job(tmp_path / "joined", still, job.scored)
    job(tmp_path / "alone", still, "--data-path", both[1], "--eval-data-path", both[1])
    assert [line["loss"], line["loss/b"]] == pytest.approx(
        [*steps(tmp_path / "joined"), *steps(tmp_path / "alone")], abs=1e-5
    )
    for prefix, run in (("", "joined"), ("b/", "alone")):
        expected = {
            key: value for key, value in figures(tmp_path / run, intervals=False).items() if key != "trained_on"
        }
        assert {key: scores[prefix + key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_a_weighted_mixture_resumes_exactly_and_is_the_same_on_two_ranks(glm, tmp_path):
    flags = ["--data-path", *halves(glm), "--data-weights", 2, 0.5, "--shuffle", "--global-batch-size", 4]
    glm(tmp_path / "whole", flags)
    glm(tmp_path / "run", flags, "--stop-at-step", 3)
    assert "training data differs" in glm(tmp_path / "run", flags, "--data-weights", 1, 1, status=2)
    glm(tmp_path / "run", flags)
    assert steps(tmp_path / "run") == steps(tmp_path / "whole")
    shares = steps(tmp_path / "whole", "share/a")
    assert (4 * shares[0] + 2 * shares[1]) / 100 == pytest.approx(4)
    glm.recipe.on_ranks(2, [*glm.flags, *flags, "--save", tmp_path / "two"])
    assert_same_training(tmp_path / "two", tmp_path / "whole")
    assert steps(tmp_path / "two", "share/a") == shares


def test_the_split_is_written_into_the_run_and_outlives_a_picture(glm, tmp_path):
    run, flags = tmp_path / "run", ["--val-ratio", 0.34, "--on-bad-row", "skip"]
    glm.flags[glm.flags.index("--train-iters") : glm.flags.index("--train-iters") + 2] = ["--epochs", 0.5]
    glm(run, flags, "--stop-at-step", 1)
    held_out = [
        line.partition(", id ")[0].rpartition(" ")[2] for line in (run / "validation.txt").read_text().splitlines()
    ]
    for number in {*range(6)} - {int(line) - 1 for line in held_out} - {0}:
        shutil.move(glm.data.with_name(f"{number}.png"), tmp_path)
    glm(run, flags)
    assert len(held_out) == len(steps(run)) == 2
    assert [row["id"] for row in read_lines(run / "predictions.jsonl")] == held_out


def test_check_warns_of_shared_dark_and_blank_pictures(glm, tmp_path):
    Image.new("L", (60, 60), 255).save(glm.data.with_name("1.png"))
    Image.effect_noise((60, 60), 60).point(lambda value: value // 16).save(glm.data.with_name("2.png"))
    shutil.copy(glm.data.with_name("3.png"), glm.data.with_name("copy.png"))
    other = write_lines(
        glm.data.with_name("b.jsonl"), [{"query": "<image>Other?", "response": "x", "image": "copy.png"}]
    )
    printed = glm.recipe("check", "--load", "tiny", "--data-path", glm.data, "--eval-data-path", other)
    assert "1 evaluation row(s) share an image or a passage" in printed and "b.jsonl, line 1" in printed
    assert (
        f"1 image(s) are blank: {glm.data.with_name('1.png')}" in printed and "1 image(s) are nearly black" in printed
    )
