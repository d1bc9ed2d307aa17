"""Cuts a line out of its page."""

import math
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageStat

from tunebook.core.errors import BadRow

Point = tuple[float, float]

SHAPE_TOLERANCE = 0.03  # between the two scales, since a declared size is rounded


@dataclass(frozen=True)
class Cut:
    outline: tuple[Point, ...]
    # The page's width and height in the outline's units. Without it, they are pixels.
    page_size: Point | None = None

    def box(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Left, top, right and bottom, in an image of this size."""
        xs, ys = zip(*self._in_pixels(size), strict=True)
        left, top = max(0, round(min(xs))), max(0, round(min(ys)))
        right, bottom = min(size[0], round(max(xs))), min(size[1], round(max(ys)))
        if right <= left or bottom <= top:
            raise BadRow(f"its line covers no pixel of its image of {size[0]} x {size[1]}")
        return left, top, right, bottom

    def size(self, size: tuple[int, int]) -> tuple[int, int]:
        left, top, right, bottom = self.box(size)
        return right - left, bottom - top

    def apply(self, page: Image.Image) -> Image.Image:
        """The box of a slanted line holds parts of its neighbours, so those are painted in the paper's colour."""
        box = self.box(page.size)
        line = page.crop(box)
        mask = Image.new("1", line.size)
        points = [(round(x) - box[0], round(y) - box[1]) for x, y in self._in_pixels(page.size)]
        ImageDraw.Draw(mask).polygon(points, fill=1)
        return Image.composite(line, Image.new("RGB", line.size, tuple(ImageStat.Stat(line).median)), mask)

    def _in_pixels(self, size: tuple[int, int]) -> list[Point]:
        width, height = self.page_size or size
        across, down = size[0] / width, size[1] / height
        if not math.isclose(across, down, rel_tol=SHAPE_TOLERANCE):
            raise BadRow(
                f"its lines are placed on a page of {width:g} x {height:g}, but its image is {size[0]} x {size[1]}. "
                "Give the image that they were drawn on"
            )
        return [(x * across, y * down) for x, y in self.outline]


@dataclass(frozen=True)
class TurnedCut(Cut):
    """Of text that lies on its side or upside down. Stored results know a plain `Cut` by its fields."""

    turns: int = 0  # quarters, clockwise

    def size(self, size: tuple[int, int]) -> tuple[int, int]:
        width, height = super().size(size)
        return (height, width) if self.turns % 2 else (width, height)

    def apply(self, page: Image.Image) -> Image.Image:
        return super().apply(page).rotate(-90 * self.turns, expand=True)
