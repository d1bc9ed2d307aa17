"""A copy of a recipe of the last release runs on today's code, after the changelog's one line."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers import (
    ROOT,
    Recipe,
    assert_same_training,
    command_line,
    predictions,
    read_json,
    read_lines,
    write_lines,
)
from tunebook import Affects
from tunebook.cli.finding import import_recipe

OWN_FLAGS = {
    "glm4v_moe": ["--max-new-tokens", 4, "--lora-rank", 2, "--thinking"],
    "deepseek_ocr2": ["--max-new-tokens", 4, "--lora-rank", 2, "--cache-vision"],
    "luke_squad": [],
    "vision_petl": ["--method", "lora", "--no-whole-image", "--mirror", "--head-lr", 1e-3],
}


@pytest.mark.parametrize("name", OWN_FLAGS)
def test_a_released_recipe_trains_as_todays_does(last_release, data, tmp_path, monkeypatch, name):
    folder = shutil.copytree(last_release / "recipes" / name, tmp_path / "mine")
    [line] = re.findall(r"^ *(sed -i .*)$", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    subprocess.run(["bash", "-c", line], cwd=folder, check=True)
    main = import_recipe(folder).main
    assert sys.modules[main.__module__].__file__.startswith(str(folder))

    released, todays = import_recipe(folder).Config, import_recipe(Recipe(name).script.parent).Config
    assert {*released.INHERITED} == {*released.affecting(Affects.INHERITED)} <= {*todays.affecting(Affects.INHERITED)}
    assert {*released.SCORING} <= {*released.scoring()} & {*todays.scoring()}

    flags = ["--load", "tiny", "--data-path", data[name], "--eval-data-path", data[name], "--no-eval-first"]
    flags += ["--train-iters", 2, "--global-batch-size", 3, "--lr", 1e-3, *OWN_FLAGS[name], "--save"]
    Recipe(name)(flags, tmp_path / "today", ["--no-fit-head"] * (name == "vision_petl"))
    monkeypatch.chdir(tmp_path)
    lines = [
        [flags, "run", "--stop-at-step", 1],
        [flags, "run"],
        ["export", "--load", "run", *["--merge"] * (name != "luke_squad"), "--save", "whole"],
        ["predict", "--load", "whole", "--data-path", data[name], "--save", "out"],
    ]
    assert [main(command_line(line)) for line in lines] == [0] * len(lines)
    assert_same_training(tmp_path / "run", tmp_path / "today")
    assert predictions(tmp_path / "out") == predictions(tmp_path / "today")

    other = write_lines(data[name].with_name(f"fewer-{name}.jsonl"), read_lines(data[name])[:4])
    assert main(command_line([flags, "run", "--eval-data-path", other, "--allow-overlap"])) == 0
    assert read_json(tmp_path / "run/args.json")["eval_set"] == 1
