"""Conversations in the forms that other trainers use, brought into one, and what any chat model needs around them.

`tunebook.vlm` offers `Conversation` and its readers.
"""

from tunebook.conversations.answers import check_turns, last_answer, last_question, split_reasoning, with_last_answer
from tunebook.conversations.asking import all_pages, rows_asked
from tunebook.conversations.forms import ANSWERS, QUESTIONS, TURN_LISTS
from tunebook.conversations.terminal import chat_in_terminal
from tunebook.conversations.video import (
    FrameSampling,
    Video,
    read_frames,
    read_video,
    require_video_support,
    video_outline,
)
from tunebook.conversations.writing import pair_row

__all__ = [
    "check_turns", "last_answer", "last_question", "split_reasoning", "all_pages", "rows_asked", "chat_in_terminal",
    "pair_row", "Video", "FrameSampling", "read_frames", "read_video", "require_video_support", "video_outline",
    "with_last_answer", "TURN_LISTS", "QUESTIONS", "ANSWERS",
]  # fmt: skip
