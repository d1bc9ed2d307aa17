"""Settings that a row carries for itself: its thinking mode, and how its images and videos are to be seen."""

from dataclasses import dataclass
from typing import Any

from tunebook.conversations.values import Message, as_number, as_switch, from_json, is_blank, refuse, take_filled
from tunebook.core.errors import BadRow
from tunebook.data.fields import Fields
from tunebook.data.media import Media

Settings = dict[str, Any]
Names = dict[str, tuple[str, ...]]

# A setting of `View`, and its names in a row.
PIXEL_NAMES: Names = {"min_pixels": ("min_pixels",), "max_pixels": ("max_pixels",)}
ROW_NAMES = PIXEL_NAMES | {
    "start": ("video_start",),
    "end": ("video_end",),
    "fps": ("sample_fps", "video_fps", "fps"),
    "max_frames": ("max_frames", "video_max_frames"),
    "frame_count": ("nframes",),
}
# Beside a file these can only mean a clip. In a row they may as well be its answer.
PART_NAMES = ROW_NAMES | {"start": ("video_start", "start", "start_time"), "end": ("video_end", "end", "end_time")}
OTHER_SIZES = ("resized_height", "resized_width", "total_pixels", "min_frames")
ROW_SETTINGS = frozenset(("enable_thinking", "chat_template_kwargs")).union(OTHER_SIZES, *ROW_NAMES.values())


@dataclass(frozen=True)
class View:
    """What a row says about one of its images or videos. Where it is silent, the flags hold."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    low_detail: bool = False
    frames: tuple[Media, ...] = ()  # of a video that is given as images
    start: float = 0.0  # in seconds
    end: float | None = None
    fps: float | None = None
    max_frames: int | None = None
    frame_count: int | None = None

    @property
    def is_clip(self) -> bool:
        """Whether it shows something else than its file does."""
        return bool(self.frames or self.start or self.end)


def take_settings(fields: Fields, names_of: Names = PART_NAMES) -> Settings:
    """Arguments for `View`."""
    refuse(fields, OTHER_SIZES, "sets a size in a way that is not supported; max_pixels, fps and max_frames are")
    settings: Settings = {}
    for setting, names in names_of.items():
        for name, value in take_filled(fields, *names).items():
            number, is_count = as_number(value, name), setting not in ("start", "end", "fps")
            if number < 0 or (number == 0 and setting != "start") or (is_count and not number.is_integer()):
                raise BadRow(f"its {name} cannot be {value}")
            settings.setdefault(setting, int(number) if is_count else number)
    return settings


def take_row_settings(row: Fields, media_parts: list[Message]) -> tuple[Settings, bool | None]:
    """Arguments for the `View` of each of its files, and its thinking mode."""
    has_video = any(part["type"] == "video" for part in media_parts)
    if has_video and not is_blank(row.get("fps")):
        row.notes.append(
            "have an fps, at which their videos are sampled. If it describes the file, --ignore-fields fps"
        )
    settings, switches = (
        take_settings(row, ROW_NAMES if has_video else PIXEL_NAMES),
        take_filled(row, "enable_thinking"),
    )
    for name, given in take_filled(row, "chat_template_kwargs").items():
        if not isinstance(given := from_json(given, name), dict):
            raise BadRow(f"{name} must be an object")
        options = row.inner(given, name)
        settings |= take_settings(options)
        switches |= take_filled(options, "enable_thinking")
        refuse(options, tuple(options), f"in {name} is not supported")
    thinking = as_switch(switches.get("enable_thinking"))
    if switches and thinking is None:
        raise BadRow(f"enable_thinking must be true or false, not {switches['enable_thinking']!r:.40}")
    return settings, thinking
