"""Samples frames from a video, with PyAV, or from a list of images."""

import importlib.util
import io
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.core.errors import BadRow, InputError
from tunebook.data.images import load_image
from tunebook.data.media import Media

MAX_FRAME_PIXELS = 150_000_000
MOST_DRIFT = 0.1  # In seconds. While frames keep this close to an even rate, they are simply counted.
ROUNDING = 1e-3  # of a frame's time, in seconds
EXACT_SEEKING = ("mov", "matroska")


@dataclass(frozen=True)
class Video:
    frames: np.ndarray  # [frames, height, width, 3], upright RGB
    times: list[float]  # in seconds from the start of the whole video


@dataclass(frozen=True)
class FrameSampling:
    """`fps` frames a second from `start` to `end`, or `most` spread over that time. The last fills a `multiple`."""

    fps: float
    most: int
    multiple: int = 1
    start: float = 0.0
    end: float = math.inf

    def evenly_timed(self, total: int, file_fps: float) -> list[tuple[int, float]]:
        """The number and the time of each frame to take."""
        self._require_start_before(total / file_fps)
        first = min(total - 1, max(0, math.ceil((self.start - ROUNDING) * file_fps)))
        count = max(1, math.ceil(min(total, (self.end - ROUNDING) * file_fps)) - first)
        wanted = max(1, math.floor(min(count, count / file_fps * self.fps)))
        if wanted > self._most:
            offsets = [round(offset) for offset in np.linspace(0, count - 1, self._most)]
        else:
            stride = max(1.0, file_fps / self.fps)
            offsets = [min(count - 1, math.ceil(number * stride)) for number in range(wanted)]
        return self._filled([(first + offset, (first + offset) / file_fps) for offset in offsets])

    def unevenly_timed(self, times: Sequence[float], duration: float) -> list[tuple[int, float]]:
        """Likewise, with the frame that is on the screen at each time. One that stays there is repeated."""
        self._require_start_before(duration)
        end = min(self.end, duration)
        wanted = max(1.0, (end - self.start + ROUNDING) * self.fps)
        if wanted >= self._most + 1:
            moments = np.linspace(self.start, max(self.start, end - 2 * ROUNDING), self._most).tolist()
        else:
            moments = [self.start + number / self.fps for number in range(math.floor(wanted))]
        return self._filled([(bisect_right(times, moment + ROUNDING) - 1, moment) for moment in moments])

    @property
    def _most(self) -> int:
        return max(self.multiple, self.most // self.multiple * self.multiple)

    def _filled(self, frames: list[tuple[int, float]]) -> list[tuple[int, float]]:
        return frames + frames[-1:] * (-len(frames) % self.multiple)

    def _require_start_before(self, duration: float) -> None:
        if self.start >= duration:
            raise BadRow(f"its clip starts at {self.start:g} s, but the video lasts only {duration:g} s")


@cache
def require_video_support() -> None:
    if importlib.util.find_spec("av") is None:
        raise InputError("the data has videos, which need PyAV: pip install av")


def read_frames(files: Sequence[Media], fps: float, sampling: FrameSampling, white_level: int | None = None) -> Video:
    """Images that were taken `fps` times a second."""
    chosen = sampling.evenly_timed(len(files), fps)
    frames = [np.asarray(load_image(files[number], white_level=white_level)) for number, _ in chosen]
    return _video(frames, chosen)


@contextmanager
def _opened(media: Media) -> Iterator[Any]:
    import av

    assert isinstance(media, Path | bytes), "only a document has pages"
    file = str(media.absolute()) if isinstance(media, Path) else io.BytesIO(media)
    try:
        # A playlist could name remote files; only local ones may be opened.
        with av.open(file, options={"protocol_whitelist": "file"}) as container:
            yield container
    except (av.FFmpegError, IndexError) as error:
        raise BadRow(f"the video {_name(media)} is broken: {error}") from None


def _name(media: Media) -> object:
    return media if isinstance(media, Path) else "in the row"


def _plan(media: Media, sampling: FrameSampling) -> tuple[tuple[int, int], list[tuple[int, float]], list[int]]:
    """The stored width and height, and what `_choose` gives."""
    with _opened(media) as container:
        stream = container.streams.video[0]
        if stream.width * stream.height > MAX_FRAME_PIXELS:
            raise BadRow(f"the video {_name(media)} has frames of more than the limit of {MAX_FRAME_PIXELS:,} pixels")
        # Headers often misstate the count. Packets that an edit list discards give no frame.
        packets = [(each.pts, each.duration) for each in container.demux(stream) if each.size and not each.is_discard]
        if not (packets and stream.width and stream.height):
            raise BadRow(f"the video {_name(media)} is broken: it has no frames")
        return (stream.width, stream.height), *_choose(stream, packets, sampling)


def video_outline(media: Media, sampling: FrameSampling) -> tuple[tuple[int, int], list[float]]:
    """The two sides of its frames, and the times that `read_video` takes, without decoding any."""
    size, chosen, _ = _plan(media, sampling)
    return size, [time for _, time in chosen]


def read_video(media: Media, sampling: FrameSampling) -> Video:
    _, chosen, stamps = _plan(media, sampling)
    kept, wanted = {}, {number for number, _ in chosen}
    with _opened(media) as container:
        for number, frame in _numbered_frames(container, stamps, chosen[0][0]):
            if number in wanted:
                kept[number] = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            if number >= chosen[-1][0]:
                break
    if missing := wanted - kept.keys():
        raise BadRow(f"the video {_name(media)} is broken: it lacks frame {min(missing) + 1}")
    return _video([kept[number] for number, _ in chosen], chosen)


def _choose(stream: Any, packets: list[Any], sampling: FrameSampling) -> tuple[list[tuple[int, float]], list[int]]:
    """The frames to take, and every frame's time stamp, if the file has them."""
    file_fps = float(stream.average_rate or stream.guessed_rate or 25)
    if any(stamp is None for stamp, _ in packets):
        return sampling.evenly_timed(len(packets), file_fps), []
    stamps, tick = sorted(stamp for stamp, _ in packets), float(stream.time_base)
    times = [(stamp - stamps[0]) * tick for stamp in stamps]
    if all(abs(time - number / file_fps) <= MOST_DRIFT for number, time in enumerate(times)):
        return sampling.evenly_timed(len(packets), file_fps), stamps
    last_lasts = (max(packets, key=lambda packet: packet[0])[1] or 0) * tick or 1 / file_fps
    return sampling.unevenly_timed(times, times[-1] + last_lasts), stamps


def _numbered_frames(container: Any, stamps: list[int], first: int) -> Iterator[tuple[int, Any]]:
    """From frame `first` or earlier. Seeking spares decoding an hour of video for a clip at its end."""
    if first and len(set(stamps)) == len(stamps) > 0 and container.format.name.startswith(EXACT_SEEKING):
        container.seek(stamps[first], stream=container.streams.video[0])
        frames = container.decode(video=0)
        if (frame := next(frames, None)) is not None and frame.pts <= stamps[first]:
            yield bisect_left(stamps, frame.pts), frame
            yield from ((bisect_left(stamps, frame.pts), frame) for frame in frames)
            return
        container.seek(0)  # It landed too late, as it can where frames refer to those before a key frame.
    yield from enumerate(container.decode(video=0))


def _video(frames: list[np.ndarray], chosen: list[tuple[int, float]]) -> Video:
    if len(sizes := {f"{frame.shape[1]} x {frame.shape[0]}" for frame in frames}) > 1:
        raise BadRow(f"its video's frames differ in size: {', '.join(sorted(sizes)[:3])}")
    return Video(np.stack(frames), [time for _, time in chosen])
