"""Scans of 10, 12 or 14 bits in files of 16."""

import numpy as np
import pytest
from PIL import Image

from tests.helpers import Recipe, read_json, steps, write_lines
from tunebook import BadRow
from tunebook.data import load_image

PAGE = np.random.default_rng(0).integers(0, 256, (40, 60))
PAGE[0, 0] = 255
ROWS = {
    "glm4v_moe": lambda image, n: {"query": "<image>?", "response": "A", "images": [image]},
    "deepseek_ocr2": lambda image, n: {"image": image, "text": "A"},
    "vision_petl": lambda image, n: {"image": image, "label": "ab"[n]},
}


def scan(path, level, brightness=1.0):
    values = np.rint(np.floor(PAGE * brightness) * (level / 255))
    Image.fromarray(values.astype(np.uint8 if level == 255 else np.uint16)).save(path)
    return path


def data(folder, recipe, *levels):
    names = [scan(folder / f"{level}-{n}.png", level, 1 - n / 4).name for n, level in enumerate(levels)]
    return write_lines(folder / f"{levels}.jsonl", [ROWS[recipe](name, n) for n, name in enumerate(names)])


@pytest.mark.parametrize("name", ROWS)
def test_twelve_bits_train_as_eight_do_and_the_level_travels(name, tmp_path):
    recipe = Recipe(name)
    for level in (255, 4095):
        flags = ["--data-path", data(tmp_path, name, level, level), "--train-iters", 1, "--val-ratio", 0]
        recipe("--load", "tiny", flags, "--save", tmp_path / str(level))
    assert steps(tmp_path / "4095") == pytest.approx(steps(tmp_path / "255"), abs=1e-6)
    assert read_json(tmp_path / "4095/export/args.json")["settings"]["white_level"] == 4095

    deeper = ["check", "--load", tmp_path / "4095", "--eval-data-path", data(tmp_path, name, 65535, 65535)]
    assert "the model was trained with 4095. Give --white-level" in recipe.refuses(deeper)
    recipe(deeper, "--white-level", 65535)
    assert "it is not clear" in recipe.refuses(
        "check", "--load", "tiny", "--data-path", data(tmp_path, name, 4095, 65535)
    )


@pytest.mark.parametrize("level", [1023, 4095, 16383, 65535])
def test_an_image_on_its_own_shows_its_level(tmp_path, level):
    assert np.array_equal(np.asarray(load_image(scan(tmp_path / "a.tif", level)))[..., 0], PAGE)


def test_an_image_that_its_level_would_blank_is_a_bad_row(tmp_path):
    with pytest.raises(BadRow, match="far above the --white-level 4095"):
        load_image(scan(tmp_path / "a.png", 65535), white_level=4095)
