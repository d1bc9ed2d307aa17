"""Frames are chosen by their times. Each test frame's grey level says which it is."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from transformers import AutoProcessor

from tests.glm4v_moe.opened import conversations
from tests.helpers import write_lines
from tunebook import BadRow
from tunebook.conversations.video import FrameSampling, read_video
from tunebook.recipes.glm4v_moe.config import Config

STEP = 5  # grey levels from one frame to the next


def write_video(path, times):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=4, options={"crf": "5", "g": "6"})
        stream.width, stream.height = 32, 32
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), STEP * number, np.uint8))
            frame.pts, frame.time_base = round(4 * time), Fraction(1, 4)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbers(video):
    return [round(frame.mean() / STEP) for frame in video.frames]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_clip_has_only_its_own_frames(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", np.arange(40) / 4)
    clip = read_video(path, FrameSampling(fps=2, most=64, start=6, end=8))
    assert numbers(clip) == [24, 26, 28, 30] and clip.times == [6, 6.5, 7, 7.5]
    assert numbers(read_video(path, FrameSampling(fps=2, most=2, start=6, end=8))) == [24, 31]
    with pytest.raises(BadRow, match="lasts only 10 s"):
        read_video(path, FrameSampling(fps=2, most=64, start=11))


def test_an_uneven_video_shows_what_was_on_the_screen(tmp_path):
    path = write_video(tmp_path / "a.mp4", [*np.arange(8) / 4, 5, 6.25, 8, 8.25])
    whole = read_video(path, FrameSampling(fps=1, most=64))
    assert numbers(whole)[:8] == [0, 4, 7, 7, 7, 8, 8, 9] and whole.times[:8] == [*range(8)]
    assert numbers(read_video(path, FrameSampling(fps=1, most=64, start=4, end=6))) == [7, 8]


def test_rows_give_clips_lists_and_folders(base, tmp_path):
    write_video(tmp_path / "a.mp4", np.arange(40) / 4)
    (tmp_path / "frames").mkdir()
    names = [f"frames/{number}.png" for number in (8, 9, 10, 11)]
    for number, name in enumerate(names):
        Image.new("RGB", (28, 28), (60 * number,) * 3).save(tmp_path / name)
    fields = [
        {"videos": [names]},
        {"video": names},
        {"video": "frames"},
        {"videos": [{"video": names, "sample_fps": 0.5}]},
        {"video": "a.mp4", "video_start": 6, "video_end": 8},
        {"videos": [{"path": "a.mp4", "start": 2, "end": 6, "fps": 1}]},
        {"video": "a.mp4", "chat_template_kwargs": {"nframes": 4}},
    ]
    path = write_lines(tmp_path / "rows.jsonl", [{"query": "<video>", "response": "A", **each} for each in fields])
    dataset = conversations(path, AutoProcessor.from_pretrained(base), Config())
    samples = [dataset.load(index, 0) for index in range(len(fields))]
    stamps = ["".join(piece[0] for piece in dataset.show(each).split("<|end_of_image|>")[1:]) for each in samples]
    assert stamps == ["01", "01", "01", "04", "67", "24", "06"]
    assert all(each.media["pixel_values"].equal(samples[0].media["pixel_values"]) for each in samples[1:4])
    # --cache-vision must not take one clip of a file for another.
    assert len({dataset.pictures(index)[0] for index in range(len(fields))}) == 5
