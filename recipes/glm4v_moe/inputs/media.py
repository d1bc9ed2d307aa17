"""Images and videos as the vision encoder's patches, and the positions of their tokens."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from PIL import Image
from transformers.models.glm4v.image_processing_glm4v import smart_resize

from tunebook import BadRow
from tunebook.conversations import FrameSampling, Video, read_frames, read_video, video_outline
from tunebook.data import Media, image_size, load_image
from tunebook.vlm import View

from ..config import Config
from .fitting import Size

PLACEHOLDER = re.compile(r"<\|image\|>|<\|video\|>")
LOW_DETAIL_PIXELS = 512 * 512
BY_THE_FLAGS = View()

# The text that replaces the template's placeholder, and the model's inputs, which join along dimension 0.
Encoded = tuple[str, dict[str, torch.Tensor]]


class MediaEncoder:
    """Gives `pixel_values` [patches, 3 * 2 * 14 * 14], and `image_grid_thw` [images, 3] in patches."""

    def __init__(self, processor: Any, config: Config) -> None:
        self._processor, self._config = processor, config
        self._merge = processor.image_processor.merge_size
        self._side = processor.image_processor.patch_size * self._merge  # of a token, in pixels
        self.image_limits = self._image_limits_for(BY_THE_FLAGS)

    def _image_limits_for(self, view: View) -> dict[str, int]:
        return self._limits(self._processor.image_processor, self._processor.image_processor.temporal_patch_size, view)

    def video_limits(self) -> dict[str, int]:
        """One pair for all videos: the least for the shortest, and the most for one at the frame cap."""
        preprocessor = self._processor.video_processor
        shortest = self._limits(preprocessor, preprocessor.temporal_patch_size, BY_THE_FLAGS)["shortest_edge"]
        return self._video_limits_for(self._config.video_max_frames, BY_THE_FLAGS) | {"shortest_edge": shortest}

    def _video_limits_for(self, frames: int, view: View) -> dict[str, int]:
        preprocessor, tokens = self._processor.video_processor, self._config.video_max_tokens
        limits = self._limits(preprocessor, frames, view)
        if not tokens or view.max_pixels:
            return limits
        most = tokens * self._side**2 * preprocessor.temporal_patch_size
        most = min(most, limits["longest_edge"]) if self._config.max_pixels or view.low_detail else most
        return {"shortest_edge": min(most, limits["shortest_edge"]), "longest_edge": most}

    def most_tokens(self, kind: str) -> int:
        """That the limits allow for one image or video."""
        limits = self.image_limits if kind == "image" else self.video_limits()
        return int(limits["longest_edge"] // self._processor.image_processor.temporal_patch_size // self._side**2)

    def _limits(self, preprocessor: Any, frames: int, view: View) -> dict[str, int]:
        """The processor bounds frames x height x width, and counts an image as two frames. A row wins over a flag."""
        least, most = view.min_pixels or self._config.min_pixels, view.max_pixels or self._config.max_pixels
        shortest = least * frames if least else preprocessor.size["shortest_edge"]
        longest = most * frames if most else max(shortest, preprocessor.size["longest_edge"])
        if view.min_pixels and not view.max_pixels:
            longest = max(shortest, longest)
        if view.low_detail:
            longest = min(longest, LOW_DETAIL_PIXELS * frames)
        return {"shortest_edge": min(shortest, longest), "longest_edge": longest}

    def encode(self, kind: str, media: Media, view: View = BY_THE_FLAGS) -> Encoded:
        try:
            if kind == "image":
                options = self._config.values(("dpi", "white_level"))
                return self.image(load_image(media, square_pixels=True, **options), self._image_limits_for(view))
            return self._video(self._read(media, view), view)
        except ValueError as error:
            raise BadRow(f"the processor refuses its {kind}: {error}") from None

    def image(self, image: Image.Image, limits: dict[str, int]) -> Encoded:
        inputs = self._processor.image_processor(images=[image], size=limits, return_tensors="pt")
        return self._processor.replace_image_token(inputs, 0), dict(inputs)

    def smallest(self) -> Encoded:
        """One token of black."""
        return self.image(Image.new("RGB", (1, 1)), {"shortest_edge": 1, "longest_edge": 1})

    def _most_frames(self, view: View) -> int:
        return view.frame_count or view.max_frames or self._config.video_max_frames

    def _sampling(self, view: View) -> tuple[float, FrameSampling]:
        """A list of frames has been sampled already: its rate gives their times, and thins nothing."""
        fps, multiple = view.fps or self._config.video_fps, self._processor.video_processor.temporal_patch_size
        rate = math.inf if view.frames or view.frame_count else fps
        return fps, FrameSampling(rate, self._most_frames(view), multiple, view.start, view.end or math.inf)

    def _read(self, media: Media, view: View) -> Video:
        fps, sampling = self._sampling(view)
        if view.frames:
            return read_frames(view.frames, fps, sampling, self._config.white_level)
        return read_video(media, sampling)

    def _video(self, video: Video, view: View) -> Encoded:
        preprocessor = self._processor.video_processor
        inputs = preprocessor(
            videos=[video.frames],
            # The processor writes index / fps after each pair of frames, so these are the times as they stand.
            video_metadata=[{"total_num_frames": len(video.times), "fps": 1, "frames_indices": video.times}],
            size=self._video_limits_for(len(video.frames), view),
            do_sample_frames=False,
            return_metadata=True,
            return_tensors="pt",
        )
        pairs, height, width = inputs["video_grid_thw"][0].tolist()
        # The vision encoder takes each pair of frames as an image of its own.
        as_images = {
            "pixel_values": inputs["pixel_values_videos"],
            "image_grid_thw": torch.tensor([[1, height, width]] * pairs),
        }
        return self._processor.replace_video_token(inputs, 0), as_images

    def sizes(self, kind: str, media: Media, view: View = BY_THE_FLAGS) -> Callable[[int | None], Size]:
        """Reads the header. The function takes an area in pixels to use in place of the limit."""
        pair, times = self._processor.image_processor.temporal_patch_size, [0.0]
        fps, sampling = self._sampling(view) if kind == "video" else (0.0, None)
        if sampling and not view.frames:
            (width, height), times = video_outline(media, sampling)
        else:
            width, height = image_size(media, dpi=self._config.dpi, square_pixels=kind == "image")
            times = [time for _, time in sampling.evenly_timed(len(view.frames), fps)] if sampling else times
        # Each pair of frames stands between two marks, and is followed by its time.
        stamps = "".join(self._processor.replace_frame_token_id(time, 0) for time in times[::pair]) if sampling else ""
        marks = len(self._processor.tokenizer.encode(stamps, add_special_tokens=False)) if stamps else 0

        def size(area: int | None) -> Size:
            own = replace(view, max_pixels=area) if area else view
            least, most = (
                self._video_limits_for(len(times), own) if sampling else self._image_limits_for(own)
            ).values()
            try:
                down, across = smart_resize(max(pair, len(times)), height, width, pair, self._side, least, most)
            except ValueError as error:
                raise BadRow(f"the processor refuses its {kind}: {error}") from None
            is_shrunk = across * down < round(width / self._side) * round(height / self._side) * self._side**2
            scale = math.sqrt(across * down / (width * height)) if is_shrunk else 1.0
            return Size(across * down // self._side**2 * len(times[::pair]), marks, scale)

        return size

    def estimate_tokens(self, kind: str, media: Media, view: View | None = None) -> int:
        """From an image's header; a video counts as the frame cap allows."""
        preprocessor = self._processor.image_processor
        token_area = self._side**2
        limits = self._image_limits_for(view) if view else self.image_limits
        most = limits["longest_edge"] // preprocessor.temporal_patch_size // token_area
        if kind == "video":
            frames = self._most_frames(view or BY_THE_FLAGS)
            frames = min(frames, len(view.frames) + 1) if view and view.frames else frames
            return min(int(most * frames // 2), self.most_tokens(kind))
        width, height = image_size(media, dpi=self._config.dpi, square_pixels=True)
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
