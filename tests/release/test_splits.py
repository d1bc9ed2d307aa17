"""The last release parted the copies of an image. Its runs keep their own validation rows."""

import os
import subprocess
import sys

import pytest
from PIL import Image

from tests.helpers import Recipe, assert_same_training, command_line, noise, read_lines


@pytest.mark.scale
@pytest.mark.parametrize("own", [["--method", "linear"], ["--validate"]], ids=["val-ratio", "validate"])
def test_a_released_run_resumes_with_its_own_split(last_release, tmp_path, own):
    for number in range(12):
        path = noise(tmp_path / "photos" / "ab"[number % 2] / f"{number}.png", 4, 4, number)
        image = Image.open(path).resize((64, 64))
        for suffix in (".png", ".jpg", ".bmp"):
            image.save(path.with_suffix(suffix))
    flags, variables = (
        ["--load", "tiny", "--data-path", tmp_path / "photos", *own],
        {"PYTHONPATH": f"{last_release}/src"},
    )
    for more in (["--save", tmp_path / "whole"], ["--stop-at-step", 2, "--save", tmp_path / "stopped"]):
        command = [
            sys.executable,
            "-P",
            "-m",
            "tunebook",
            "vision_petl",
            *command_line([flags, more], has_overlap_flag=False),
        ]
        subprocess.run(command, env=os.environ | variables, check=True)
    assert "resuming after step 2" in Recipe("vision_petl")(flags, "--save", tmp_path / "stopped")
    Recipe("vision_petl")(flags, "--train-iters", 1, "--save", tmp_path / "new")

    assert_same_training(tmp_path / "stopped", tmp_path / "whole")
    ids = {
        run: [row["id"] for row in read_lines(tmp_path / run / "predictions.jsonl")]
        for run in ("whole", "stopped", "new")
    }
    assert ids["stopped"] == ids["whole"] != ids["new"]
