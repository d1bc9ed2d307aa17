"""Fits a training sample into --seq-length, by shrinking its largest images and videos as far as that demands."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tunebook.vlm import Conversation, View, require_fit

from ..config import Config
from .boxes import with_boxes_written
from .chat import Chat
from .reader import samples_of, text_bytes
from .turns import Tokens, without_context_answers

TOKEN_AREA = 28 * 28
# Below so many tokens for an image, or for a pair of frames, too little is left to learn from.
LEAST_TOKENS = {"image": 64, "video": 16}
MARKS_PER_PAIR = 12  # at most, for its time and the marks around it


class Size(NamedTuple):
    tokens: int
    marks: int = 0  # the further tokens of a video
    scale: float = 1.0  # of its sides


@dataclass(frozen=True)
class Picture:
    """An image or a video of a conversation."""

    kind: str
    size_at: Callable[[int | None], Size]  # by the most pixels of a frame; None stands for its own limit
    least_area: int

    def within(self, area: int | None) -> tuple[int | None, Size]:
        """The limit that it needs, if any, to cover at most about this area; and its size then."""
        whole, area = self.size_at(None), area and max(area, self.least_area)
        return (area, size) if area and (size := self.size_at(area)).tokens < whole.tokens else (None, whole)


def pictures_of(conversation: Conversation, media: Any, config: Config) -> list[Picture]:
    """`media` is the `MediaEncoder`."""
    views = [conversation.views.get(place, View()) for place in range(len(conversation.media))]
    return [
        Picture(kind, media.sizes(kind, file, view), _least_area(kind, view, config))
        for (kind, file), view in zip(conversation.media, views, strict=True)
    ]


def _least_area(kind: str, view: View, config: Config) -> int:
    return max(LEAST_TOKENS[kind] * TOKEN_AREA, view.min_pixels or config.min_pixels or 0)


def tokens_within(pictures: list[Picture], area: int | None) -> int:
    return sum(size.tokens + size.marks for _, size in (picture.within(area) for picture in pictures))


def bound_when_shrunk(conversation: Conversation, config: Config) -> int:
    """At least `tokens_within` the least area, without opening a file. A thin image can exceed its area."""
    total = 0
    for place, (kind, _) in enumerate(conversation.media):
        view = conversation.views.get(place, View())
        pairs = 1 if kind == "image" else 1 + (view.frame_count or view.max_frames or config.video_max_frames) // 2
        total += pairs * (2 * _least_area(kind, view, config) // TOKEN_AREA + MARKS_PER_PAIR)
    return total


def largest_area(pictures: list[Picture], room: int) -> int | None:
    """The largest limit under which they take at most `room` tokens, or else the least. None if they need none."""
    if tokens_within(pictures, None) <= room:
        return None
    areas = range(TOKEN_AREA, (max(picture.size_at(None).tokens for picture in pictures) + 1) * TOKEN_AREA, TOKEN_AREA)
    return areas[max(0, bisect_right(areas, room, key=lambda area: tokens_within(pictures, area)) - 1)]


def shrunk(conversation: Conversation, pictures: list[Picture], area: int | None) -> tuple[Conversation, list[Size]]:
    views, sizes = dict(conversation.views), []
    for place, picture in enumerate(pictures):
        limit, size = picture.within(area)
        views |= {place: replace(views.get(place, View()), max_pixels=limit)} if limit else {}
        sizes.append(size)
    return replace(conversation, views=views), sizes


def text_tokens(chat: Chat, conversation: Conversation) -> Tokens:
    """With one token for each image or video."""
    return without_context_answers(chat.tokenise(conversation, chat.render(conversation)), conversation)


def text_length(chat: Chat, conversation: Conversation) -> int:
    """Of its longer side, without its images' tokens. Of a rejected answer that was cut already, a part will do."""
    sides = [side for side in (conversation, conversation.rejected) if side and not side.is_cut]
    return max(len(text_tokens(chat, side).ids) for side in sides) - len(conversation.media)


def check_row(conversation: Conversation, chat: Chat, media: Any, config: Config) -> None:
    """Its boxes must lie in their images, and it must fit once those are shrunk."""

    def least_tokens() -> int:
        sides = samples_of(with_boxes_written(conversation), config)
        return max(text_length(chat, side) + tokens_within(pictures_of(side, media, config), 1) for side in sides)

    if conversation.boxes:
        with_boxes_written(conversation)
    images = bound_when_shrunk(conversation, config) if conversation.media else 0
    require_fit(text_bytes(conversation) + images, least_tokens, config)
