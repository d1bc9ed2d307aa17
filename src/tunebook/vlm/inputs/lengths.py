"""What keeps answers whole: the check of a row's length before step 1, and a cap on generation that fits the data."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np

from tunebook.core.errors import BadRow, InputError, log
from tunebook.data.fields import Fields, TooLong
from tunebook.data.selection import Selection
from tunebook.settings.language import LanguageConfig

C = TypeVar("C", bound=LanguageConfig)

MOST_TEXT_BYTES, BYTES_PER_TOKEN = 2**18, 8  # A row's limit is the first, or so many bytes for each of --seq-length.
ANSWER_BYTES = "answer bytes"  # in `Fields.numbers`
ROOM, MOST_ROOM = 1.25, 2  # A right answer may be spelled in more tokens than its reference.
MOST_MEASURED = 1000
HIGHEST_CAP = 2**15


@runtime_checkable
class WithAnswers(Protocol):
    """A dataset whose reader calls `note_text`."""

    records: Selection[Any]

    def answer_tokens(self, row: int) -> int:
        """Of the answer that evaluation generates for this record."""


def note_text(fields: Fields, config: LanguageConfig, text_bytes: int, answer_bytes: int) -> None:
    """For a reader, which thereby refuses a huge text before anything tokenises it."""
    if text_bytes > MOST_TEXT_BYTES and text_bytes > BYTES_PER_TOKEN * config.seq_length:
        limit = max(MOST_TEXT_BYTES, BYTES_PER_TOKEN * config.seq_length)
        raise BadRow(
            f"its text has {text_bytes:,} bytes, and the limit at --seq-length {config.seq_length} is {limit:,}"
        )
    if answer_bytes * MOST_ROOM > config.max_new_tokens:  # A token has at least one byte.
        fields.numbers[ANSWER_BYTES] = answer_bytes


def require_fit(at_most: int, count_tokens: Callable[[], int], config: LanguageConfig) -> None:
    """For a `Reader.check`. Tokenising takes time, so `at_most` is a cheap bound that settles most rows."""
    if at_most > config.seq_length and not config.cut_long_samples and (tokens := count_tokens()) > config.seq_length:
        raise TooLong(tokens, config.seq_length)


def with_room_for_answers(config: C, *datasets: object, room: float = ROOM) -> C:
    """Raises a --max-new-tokens that no flag has given, so that the longest reference of these datasets fits."""
    if "max_new_tokens" not in config.left_to_data:
        return config
    longest, place = max((_longest_answer(each) for each in datasets if isinstance(each, WithAnswers)), default=(0, ""))
    if longest > HIGHEST_CAP:
        raise InputError(f"{place} has an answer of {longest} tokens. Shorten it, or give --max-new-tokens")
    if (cap := math.ceil(room * longest)) <= config.max_new_tokens:
        return config
    log.info("--max-new-tokens is %d, since the longest answer has %d tokens (%s)", cap, longest, place)
    return replace(config, max_new_tokens=cap)


def _longest_answer(dataset: WithAnswers) -> tuple[int, str]:
    sizes, longest = dataset.records.numbers(ANSWER_BYTES), (0, "")
    for row in np.argsort(-sizes, kind="stable")[:MOST_MEASURED].tolist():
        if sizes[row] <= longest[0]:
            break
        with suppress(BadRow):  # It is reported when it is loaded.
            longest = max(longest, (dataset.answer_tokens(row), dataset.records.where(row)))
    return longest
