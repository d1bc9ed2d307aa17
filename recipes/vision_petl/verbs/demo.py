"""The demo's data: shapes of any colour, size, angle and place."""

import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

from tunebook.cli import show_command

from ..config import Config

SIDE = 224
# The radii of each outline's corners, going once round.
SHAPES = {"circle": [1.0] * 60, "square": [1.0] * 4, "star": [1.0, 0.4] * 5, "triangle": [1.0] * 3}
IMAGES_PER_CLASS = {"train": 16, "test": 25}


def write_data(folder: Path) -> None:
    generator = random.Random(0)
    for split, count in IMAGES_PER_CLASS.items():
        for shape, radii in SHAPES.items():
            (folder / split / shape).mkdir(parents=True)
            for number in range(count):
                _draw(radii, generator).save(folder / split / shape / f"{number}.png")


def _draw(radii: list[float], generator: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), tuple(generator.randint(180, 255) for _ in range(3)))
    size, turn = generator.uniform(40, 70), generator.uniform(0, math.tau)
    x, y = (SIDE / 2 + generator.uniform(-25, 25) for _ in range(2))
    angles = [turn + math.tau * corner / len(radii) for corner in range(len(radii))]
    corners = [(x + size * r * math.cos(a), y + size * r * math.sin(a)) for r, a in zip(radii, angles, strict=True)]
    ImageDraw.Draw(image).polygon(corners, fill=tuple(generator.randint(0, 150) for _ in range(3)))
    return image


def suggest_next(config: Config) -> None:
    arguments = ["predict", "--load", config.save, "--images", config.path("data_path").parent / "test" / "star"]
    show_command("Next, classify a folder", Path(__file__).parents[1], arguments)
