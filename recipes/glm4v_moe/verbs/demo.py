"""The demo's data: one coloured shape in one corner, and questions that only the image answers."""

import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from tunebook import write_json_lines
from tunebook.cli import show_command

from ..config import Config

SIDE = 56  # four image tokens
COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (40, 80, 220), "yellow": (235, 210, 40)}
CORNERS = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
COLOUR_QUESTION, CORNER_QUESTION = "What colour is it?", "Where is it?"
SPLITS = {"train": 1024, "test": 128}


def write_data(folder: Path) -> None:
    (folder / "images").mkdir()
    generator = random.Random(0)
    for split, size in SPLITS.items():
        rows = [_write_sample(folder, f"{split}-{number}", generator) for number in range(size)]
        write_json_lines(folder / f"{split}.jsonl", rows)


def _write_sample(folder: Path, name: str, generator: random.Random) -> dict[str, Any]:
    colour, corner = generator.choice(list(COLOURS)), generator.choice(list(CORNERS))
    image = Image.new("RGB", (SIDE, SIDE), (generator.randint(225, 255),) * 3)
    size = generator.randint(16, 24)
    left, top = (half * SIDE // 2 + generator.randint(0, SIDE // 2 - size - 1) for half in CORNERS[corner])
    fill = tuple(channel + generator.randint(-20, 20) for channel in COLOURS[colour])
    canvas = ImageDraw.Draw(image)
    # Without a speck of its own, some test images would be near-duplicates of training images.
    x, y = (random.Random(f"{name} {axis}").randrange(SIDE - 4) for axis in "xy")
    canvas.rectangle((x, y, x + 3, y + 3), fill=(150, 150, 150))
    draw = canvas.ellipse if generator.random() < 0.5 else canvas.rectangle
    draw((left, top, left + size, top + size), fill=fill)
    image.save(folder / "images" / f"{name}.png")

    question, answer = generator.choice([(COLOUR_QUESTION, colour), (CORNER_QUESTION, corner)])
    messages = [{"role": "user", "content": f"<image>{question}"}, {"role": "assistant", "content": answer}]
    return {"id": name, "messages": messages, "images": [f"images/{name}.png"]}


def suggest_next(config: Config) -> None:
    image = config.path("data_path").parent / "images" / "test-0.png"
    arguments = ["predict", "--load", config.save, "--images", image, "--question", COLOUR_QUESTION]
    show_command("Next, ask the model yourself", Path(__file__).parents[1], arguments)
