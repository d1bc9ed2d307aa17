"""The demo's data: strings of three to six digits. No held-out string occurs in training."""

import random
from pathlib import Path

import pillow_heif
from PIL import Image, ImageDraw, ImageFont

from tunebook import write_json_lines
from tunebook.cli import show_command

from ..config import Config

SIDE, CELL = 256, 64  # the tiny model's view, and what one of its patches covers
SPLITS = {"test": 200, "train": 3000}
INBOX = {"report.pdf": ("4711", "90210", "123456"), "fax.tiff": ("8080", "31415"), "photo.heic": ("27182",)}


def write_data(folder: Path) -> None:
    (folder / "images").mkdir()
    generator, font = random.Random(0), ImageFont.load_default(56)
    used: set[str] = set()
    for split, count in SPLITS.items():
        rows: list[dict[str, str]] = []
        while len(rows) < count:
            text = "".join(generator.choices("0123456789", k=generator.randint(3, 6)))
            if text not in used:
                used.add(text)
                rows.append({"image": f"images/{split}-{len(rows)}.png", "text": text})
                _draw(text, font).save(folder / rows[-1]["image"], compress_level=1)
        write_json_lines(folder / f"{split}.jsonl", rows)
    _write_inbox(folder / "inbox", {name: [_draw(text, font) for text in texts] for name, texts in INBOX.items()})


def _write_inbox(folder: Path, documents: dict[str, list[Image.Image]]) -> None:
    folder.mkdir()
    for name, (first, *others) in documents.items():
        if name.endswith(".heic"):
            pillow_heif.from_pillow(first.convert("RGB")).save(folder / name, quality=90)
        else:  # At the default --dpi, a page comes back in the size that the model has learned.
            first.save(folder / name, save_all=True, append_images=others, resolution=Config.dpi)


def _draw(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont) -> Image.Image:
    image = Image.new("L", (SIDE, SIDE), "gray")  # normalises to zero, which a model from scratch learns from sooner
    for position, digit in enumerate(text):
        row, column = divmod(position, SIDE // CELL)
        centre = ((column + 0.5) * CELL, (row + 0.5) * CELL)
        ImageDraw.Draw(image).text(centre, digit, fill="black", font=font, anchor="mm", stroke_width=1)
    return image


def suggest_next(config: Config) -> None:
    data, recipe = config.path("data_path").parent, Path(__file__).parents[1]
    show_command("Next, see whether training helped", recipe, ["diff", config.save])
    documents = data / "inbox" if (data / "inbox").is_dir() else data / "images" / "test-0.png"  # Older runs lack it.
    show_command("Then turn documents into Markdown", recipe, ["predict", "--load", config.save, "--images", documents])
