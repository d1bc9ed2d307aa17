"""Pictures and videos as the tower's patches, and the positions of their tokens."""

import re
from itertools import groupby
from typing import Any

import torch
from PIL import Image

from tunebook.core import BadRow
from tunebook.core.data import Media, image_size, load_image

from .config import Config
from .video import read_video

PLACEHOLDER = re.compile(r"<\|image\|>|<\|video\|>")

# The text that replaces the template's placeholder, and the model's inputs, which join along dimension 0.
Encoded = tuple[str, dict[str, torch.Tensor]]


class MediaEncoder:
    """Gives `pixel_values` [patches, 3 * 2 * 14 * 14], and `image_grid_thw` [images, 3] in patches."""

    def __init__(self, processor: Any, config: Config) -> None:
        self._processor, self._config = processor, config
        self._merge = processor.image_processor.merge_size
        self._image_limits = self._limits(processor.image_processor, processor.image_processor.temporal_patch_size)

    def _limits(self, preprocessor: Any, frames: int) -> dict[str, int]:
        """The processor bounds frames x height x width, and counts an image as two frames."""
        least, most = self._config.min_pixels, self._config.max_pixels
        shortest = least * frames if least else preprocessor.size["shortest_edge"]
        longest = most * frames if most else max(shortest, preprocessor.size["longest_edge"])
        return {"shortest_edge": min(shortest, longest), "longest_edge": longest}

    def encode(self, kind: str, media: Media) -> Encoded:
        try:
            return self.image(load_image(media)) if kind == "image" else self._video(media)
        except ValueError as error:
            raise BadRow(f"the processor refuses its {kind}: {error}") from None

    def image(self, image: Image.Image, limits: dict[str, int] | None = None) -> Encoded:
        inputs = self._processor.image_processor(images=[image], size=limits or self._image_limits, return_tensors="pt")
        return self._processor.replace_image_token(inputs, 0), dict(inputs)

    def smallest(self) -> Encoded:
        """One token of black."""
        return self.image(Image.new("RGB", (1, 1)), {"shortest_edge": 1, "longest_edge": 1})

    def _video(self, media: Media) -> Encoded:
        preprocessor = self._processor.video_processor
        video = read_video(
            media, self._config.video_fps, self._config.video_max_frames, preprocessor.temporal_patch_size
        )
        inputs = preprocessor(
            videos=[video.frames],
            video_metadata=[
                {"total_num_frames": video.total_frames, "fps": video.fps, "frames_indices": video.indices}
            ],
            size=self._limits(preprocessor, len(video.frames)),
            do_sample_frames=False,
            return_metadata=True,
            return_tensors="pt",
        )
        pairs, height, width = inputs["video_grid_thw"][0].tolist()
        # The tower takes each pair of frames as an image of its own.
        as_images = {
            "pixel_values": inputs["pixel_values_videos"],
            "image_grid_thw": torch.tensor([[1, height, width]] * pairs),
        }
        return self._processor.replace_video_token(inputs, 0), as_images

    def estimate_tokens(self, kind: str, media: Media) -> int:
        """From an image's header; a video counts as the frame cap allows."""
        preprocessor = self._processor.image_processor
        token_area = (preprocessor.patch_size * self._merge) ** 2
        most = self._image_limits["longest_edge"] // preprocessor.temporal_patch_size // token_area
        if kind == "video":
            return int(most * self._config.video_max_frames // 2)
        width, height = image_size(media)
        return int(min(most, width * height // token_area))

    def positions(self, ids: list[int], inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """Multimodal rotary positions [3, T]: time, row and column. Text has the same position on all three."""
        parts, start, remaining = [], 0, iter(inputs["image_grid_thw"].tolist() if inputs else ())
        for is_image, run in groupby(ids, key=lambda token: token == self._processor.image_token_id):
            if is_image:
                _, height, width = next(remaining)
                extent = (1, height // self._merge, width // self._merge)
                offsets = torch.cartesian_prod(*map(torch.arange, extent)).T
            else:
                offsets = torch.arange(len(list(run))).expand(3, -1)
            parts.append(start + offsets)
            start += int(offsets.max()) + 1
        return torch.cat(parts, dim=1)
