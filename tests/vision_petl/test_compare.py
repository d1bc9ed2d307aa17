import numpy as np
import pytest
from PIL import Image
from scipy import stats

from tests.helpers import noise, read_json, read_lines
from tunebook.recipes.vision_petl.verbs import compare


@pytest.fixture(autouse=True)
def runs_in_this_process(petl, monkeypatch):
    monkeypatch.setattr(
        compare, "_train", lambda protocol, run, flags: petl("--config", protocol, "--save", run, flags)
    )


def test_the_runs_ask_the_data_and_go_by_a_sources_score(petl, bases, tmp_path):
    for number in range(18):
        folder = tmp_path / ("set" if number < 10 else "one" if number < 14 else "two") / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(0, 4096, (8, 8), np.uint16)).save(
            folder / f"{number}.png"
        )
    data = ["--data-path", tmp_path / "set", "--eval-data-path", tmp_path / "one", tmp_path / "two"]
    flags = ["--load", bases / "vit", "--method", "lora", "--epochs", 2, "--lrs", 0.01, "--export-best", "one/loss"]
    petl("compare", data, flags, "--save", out := tmp_path / "out")
    assert read_json(out / "lora_lr0.01/args.json")["settings"]["white_level"] == 4095
    loss = read_json(out / "lora_lr0.01_validation/eval.json")["loss"]
    assert read_json(out / "compare.json")["results"][0]["validation"] == {"0.01": loss}


def test_rates_are_chosen_without_the_test_set_and_seeds_share_their_pictures(petl, bases, tmp_path):
    for number in range(36):
        noise(
            tmp_path / "set" / ("train" if number < 24 else "test") / "ab"[number % 2] / f"{number}.png", 40, 36, number
        )
    flags = ["compare", "--load", bases / "vit", "--data-path", tmp_path / "set", "--samples-per-class", 10]
    flags += [
        "--head-lr",
        0.1,
        "--epochs",
        4,
        "--global-batch-size",
        4,
        "--method",
        "linear",
        "lora",
        "--save",
        out := tmp_path / "out",
    ]
    printed = petl(flags, "--lrs", 0.001, 0.1, "--seeds", 1, 2, 3)

    results = read_json(out / "compare.json")["results"]
    for row in results:
        tried = {rate: out / f"{row['method']}_lr{rate}_validation" for rate in (0.001, 0.1)}
        for run in tried.values():
            numbers = [
                int(line["id"].rpartition("/")[2].removesuffix(".png"))
                for line in read_lines(run / "predictions.jsonl")
            ]
            assert len(numbers) == 4 and max(numbers) < 24
        scores = {rate: read_json(run / "eval.json") for rate, run in tried.items()}
        assert row["lr"] == min(scores, key=lambda rate: (-scores[rate]["top1"], scores[rate]["loss"]))

        runs = [out / f"{row['method']}_lr{row['lr']}_seed{seed}" for seed in (1, 2, 3)]
        assert len({read_json(run / "args.json")["identity"]["training data"] for run in runs}) == 1
        values = [read_json(run / "eval.json")["top1"] for run in runs]
        assert row["samples"] == 12 and row["top1"] == pytest.approx(sum(values) / 3)
        assert row["seed_margin"] == pytest.approx(stats.t.ppf(0.975, 2) * stats.sem(values))
    (behind,) = (row for row in results if "behind_best" in row)
    assert behind["behind_best"] == pytest.approx(abs(results[0]["top1"] - results[1]["top1"]))
    assert behind["behind_best_margin"] > max(row["seed_margin"] for row in results) > 0
    assert "is at an end of --lrs" in printed and "±" in printed

    assert petl(flags, "--lrs", 0.001, 0.1, "--seeds", 1, 2, 3, 4).count("\n=== ") == 2
