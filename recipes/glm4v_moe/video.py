"""Samples frames from a video, with PyAV."""

import importlib.util
import io
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tunebook.core import BadRow, InputError
from tunebook.core.data import Media

MAX_FRAME_PIXELS = 150_000_000


@dataclass(frozen=True)
class Video:
    frames: np.ndarray  # [frames, height, width, 3], upright RGB
    indices: list[int]  # their numbers in the file
    fps: float  # the file's frame rate
    total_frames: int


def require_video_support() -> None:
    if importlib.util.find_spec("av") is None:
        raise InputError("the data has videos, which need PyAV: pip install av")


def frame_indices(total: int, file_fps: float, fps: float, most: int, multiple: int) -> list[int]:
    """`fps` frames a second, or fewer spread over the whole video. The last repeats to fill a `multiple`."""
    wanted = max(1, min(total, math.floor(total / file_fps * fps)))
    most = max(multiple, most // multiple * multiple)
    if wanted > most:
        return [round(index) for index in np.linspace(0, total - 1, most)]
    stride = max(1.0, file_fps / fps)
    indices = [min(total - 1, math.ceil(number * stride)) for number in range(wanted)]
    return indices + indices[-1:] * (-wanted % multiple)


def read_video(media: Media, fps: float, most_frames: int, multiple: int = 1) -> Video:
    import av

    name = media if isinstance(media, Path) else "in the row"

    def open_file() -> av.container.InputContainer:
        # A playlist could name remote files; only local ones may be opened.
        file = str(media.absolute()) if isinstance(media, Path) else io.BytesIO(media)
        return av.open(file, options={"protocol_whitelist": "file"})

    try:
        with open_file() as container:
            stream = container.streams.video[0]
            file_fps = float(stream.average_rate or stream.guessed_rate or 25)
            if stream.width * stream.height > MAX_FRAME_PIXELS:
                raise BadRow(f"the video {name} has frames of more than the limit of {MAX_FRAME_PIXELS:,} pixels")
            # Headers often misstate the count. Packets that an edit list discards give no frame.
            total = sum(1 for packet in container.demux(stream) if packet.size and not packet.is_discard)
        indices = frame_indices(total, file_fps, fps, most_frames, multiple)
        kept = {}
        with open_file() as container:
            for number, frame in zip(range(indices[-1] + 1), container.decode(video=0), strict=False):
                if number in indices:
                    kept[number] = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
        if indices[-1] not in kept:
            raise BadRow(f"the video {name} is broken: it ends before frame {indices[-1] + 1} of {total}")
        return Video(np.stack([kept[index] for index in indices]), indices, file_fps, total)
    except (av.FFmpegError, IndexError) as error:
        raise BadRow(f"the video {name} is broken: {error}") from None
