"""Choosing settings by evidence: --patience, a source's best step, `diff` of several runs, and `compare`."""

import re
import sys
from types import SimpleNamespace

import pytest

import tunebook
from tests.helpers import Recipe, changed_tensors, command_line, read_json, read_lines, steps, write_lines
from tunebook.cli import compare
from tunebook.cli.command import main
from tunebook.recipes.luke_squad.config import Config as LukeConfig

VLM = Recipe("any_vlm")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Training helps on the source `same`, and soon hurts on `other`."""
    folder = tmp_path_factory.mktemp("data")
    answers = {"train": "aaaa", "same": "aaaa", "other": "bcde"}
    files = [
        write_lines(folder / f"{name}.jsonl", [{"query": f"{name} {n}?", "response": text} for n in range(10)])
        for name, text in answers.items()
    ]
    return [
        "--load",
        "tiny",
        "--data-path",
        files[0],
        "--eval-data-path",
        *files[1:],
        "--max-new-tokens",
        5,
        "--lr-schedule",
        "constant",
    ]


def test_patience_ends_a_run_and_exports_a_sources_best_step(job, tmp_path):
    flags = [
        *job,
        "--lr",
        3e-3,
        "--train-iters",
        50,
        "--eval-interval",
        2,
        "--export-best",
        "other/loss",
        "--patience",
        2,
        "--save",
    ]
    assert "have not bettered other/loss" in VLM(flags, tmp_path / "whole")
    losses = {
        line["step"]: line["eval/other/loss"]
        for line in read_lines(tmp_path / "whole/metrics.jsonl")
        if "eval/loss" in line
    }
    best = min(losses.keys() - {0}, key=losses.get)
    assert (
        len(steps(tmp_path / "whole")) == best + 4 < 50
        and read_json(tmp_path / "whole/export/args.json")["exported_step"] == best
    )
    assert read_json(tmp_path / "whole/eval.json")["other/loss"] == pytest.approx(losses[best], abs=1e-5)
    for more in (["--stop-at-step", best + 3], [], []):
        VLM(flags, tmp_path / "resumed", more)
    assert steps(tmp_path / "resumed") == steps(tmp_path / "whole")
    assert not changed_tensors(tmp_path / "whole/export", tmp_path / "resumed/export")
    assert "no step is left" in VLM.refuses(flags, tmp_path / "resumed", "--lr", 0.5)
    VLM(flags, tmp_path / "resumed", "--max-new-tokens", 9)
    assert not changed_tensors(tmp_path / "whole/export", tmp_path / "resumed/export")
    assert "needs a score to watch" in VLM.refuses(job, "--patience", 2)


def run_compare(*flags):
    """With its runs in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compare, "subprocess", SimpleNamespace(Popen=lambda command, process_group: command))
        patch.setattr(compare, "wait_passing_signals", lambda command: 0 * len(VLM(command[5:])))
        patch.setattr(sys, "argv", ["tunebook", "any_vlm", *command_line(["compare", *flags])])
        assert main() == 0


@pytest.mark.parametrize(("data", "name", "samples"), [("", "seed 1", 7), ("train.jsonl", "seed 1, validation", 2)])
def test_compare_scores_its_seeds_on_a_data_sets_own_split_if_it_has_one(data, name, samples, tmp_path):
    (tmp_path / "set").mkdir()
    for split, count in {"train": 10, "test": 7}.items():
        write_lines(
            tmp_path / f"set/{split}.jsonl", [{"query": f"{split} {n}?", "response": "a"} for n in range(count)]
        )
    flags = ["--load", "tiny", "--train-iters", 1, "--max-new-tokens", 2, "--seeds", 1]
    run_compare(flags, "--data-path", tmp_path / "set" / data, "--save", tmp_path / "out")
    assert read_json(tmp_path / "out/compare.json")["runs"][name]["samples"] == samples


def test_a_tie_between_rates_goes_to_the_next_score():
    tried = {rate: SimpleNamespace(scores={"exact_match": 0, "f1": f1}) for rate, f1 in {1: 3, 2: 9, 3: 5}.items()}
    assert compare._best_rate(tried, "exact_match", LukeConfig()) == 2


def test_compare_picks_on_validation_data_and_diff_takes_all_its_runs(job, tmp_path):
    flags = [
        *job,
        "--train-iters",
        8,
        "--export-best",
        "same/cer",
        "--eval-interval",
        4,
        "--lrs",
        1e-6,
        1e-2,
        "--seeds",
        1,
        2,
        3,
        "--save",
        tmp_path,
    ]
    run_compare("--val-ratio", 0.3, flags)
    found, runs = read_json(tmp_path / "compare.json"), sorted(tmp_path.glob("*_seed*"))
    assert found["lr"] == 1e-2 and found["mean"] == pytest.approx(
        sum(read_json(run / "eval.json")["same/cer"] for run in runs) / 3
    )
    assert [row["reference"] for row in read_lines(tmp_path / "lr0.01_validation/predictions.jsonl")] == ["aaaa"] * 3

    summary, page = tunebook.diff(*runs, save=tmp_path / "diff"), (tmp_path / "diff/diff.html").read_text()
    assert [each["settings"]["--seed"] for each in (summary, *summary["others"])] == [[1, 2], [1, 3]]
    curve = page.partition("<h3>Training loss")[2].partition("</svg>")[0]
    assert len({*re.findall(r'points="([^"]+)"', curve)}) == 3 and "other/cer" in page and "Is C better than A?" in page


def test_a_finished_run_keeps_its_best_step_when_it_is_scored_otherwise(job, tmp_path):
    flags = [
        *job,
        "--lr",
        1e-2,
        "--train-iters",
        8,
        "--eval-interval",
        2,
        "--export-best",
        "other/loss",
        "--save",
        tmp_path,
    ]
    VLM(flags)
    best = read_json(tmp_path / "export/args.json")["exported_step"]
    VLM(flags, "--max-new-tokens", 9)
    assert read_json(tmp_path / "export/args.json")["exported_step"] == best < 8
