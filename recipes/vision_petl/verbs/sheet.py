"""`check`'s sheet of images as the model gets them."""

from contextlib import suppress
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageOps
from PIL.PngImagePlugin import PngInfo
from torchvision.transforms.v2.functional import to_pil_image

from tunebook import BadRow, InputError, log, new_file, seeded

from ..config import Config
from ..data import Images, Preprocessor

ROWS, DRAWS, CELL, MARGIN = 12, 3, 224, 16
MARK = "Software", "tunebook"


def write_sheet(dataset: Images, config: Config, *, augment: bool) -> None:
    """A row for each of a few images, from all over the data."""
    preprocess, rows = dataset.preprocess, []
    for index in range(0, len(dataset), -(-len(dataset) // ROWS) or 1):
        with suppress(BadRow), seeded(config.seed, "sheet", index):  # `check` lists those.
            image = preprocess.open(dataset.record(index).media)
            views = [preprocess(image, augment=draw > 0) for draw in range(1 + DRAWS * augment)]
            rows.append((dataset.id(index), [image, *(_as_image(view, preprocess) for view in views)]))
    if not rows:
        return
    titles, step = ["file", "evaluation", *["training"] * DRAWS * augment], CELL + MARGIN
    sheet = Image.new("RGB", (step * len(titles), MARGIN + step * len(rows)), "white")
    draw = ImageDraw.Draw(sheet)
    for column, title in enumerate(titles):
        draw.text((column * step, 2), title, fill="black")
    for row, (name, images) in enumerate(rows):
        draw.text((0, (row + 1) * step + 2), " ".join(name.split())[-80:], fill="black")
        for column, image in enumerate(images):
            sheet.paste(ImageOps.contain(image, (CELL, CELL)), (column * step, MARGIN + row * step))
    _save(sheet, config.path("save") / "sheet.png")


def _as_image(pixels: torch.Tensor, preprocess: Preprocessor) -> Image.Image:
    """Undoes only the normalisation."""
    black, white = preprocess.blank, preprocess(Image.new("RGB", (64, 64), "white"))
    return to_pil_image((255 * (pixels - black) / (white - black)).round().clamp(0, 255).byte())


def _save(sheet: Image.Image, path: Path) -> None:
    if path.exists() and "\0".join(MARK).encode() not in path.read_bytes():
        raise InputError(f"{path} is a file that tunebook did not write. Name another --save")
    path.parent.mkdir(parents=True, exist_ok=True)
    info = PngInfo()
    info.add_text(*MARK)
    with new_file(path) as hidden:
        sheet.save(hidden, "PNG", pnginfo=info)
    log.info("%s shows images as the model gets them", path)
