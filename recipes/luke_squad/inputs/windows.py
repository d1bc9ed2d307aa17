"""How a passage falls into windows, and whether a question and its answer fit one."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from tokenizers import Tokenizer

from tunebook import BadRow

from ..config import Config

Range = tuple[int, int]  # the first and the end
EDGE_TOKENS = 4  # A text may have this many more inside a passage than alone, or than it has bytes.


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    starts: list[int]  # in characters
    ends: list[int]

    @classmethod
    def of(cls, text: str, tokenizer: Tokenizer) -> "Tokens":
        encoding = tokenizer.encode(text, add_special_tokens=False)
        offsets = encoding.offsets
        # A token carries the space before its word. One that is all space ends up empty.
        starts = [end - len(text[start:end].lstrip()) for start, end in offsets]
        return cls(encoding.ids, starts, [end for _, end in offsets])

    def __len__(self) -> int:
        return len(self.ids)

    def span(self, start: int, end: int) -> Range:
        """The tokens that overlap these characters."""
        return bisect_right(self.ends, start), bisect_left(self.starts, end)


@dataclass(frozen=True)
class Fit:
    config: Config
    tokenizer: Tokenizer
    special_tokens: int
    key: str  # of the tokenizer

    def _room(self, question_tokens: int) -> int:
        return self.config.seq_length - self.special_tokens - min(question_tokens, self.config.question_limit)

    def windows(self, question_tokens: int, passage_tokens: int) -> list[Range]:
        """Advancing by at most half the room, every answer of up to half the room is whole in some window."""
        spans, room = [], self._room(question_tokens)
        for start in count(0, max(1, min(self.config.doc_stride, room // 2))):
            spans.append((start, min(start + room, passage_tokens)))
            if start + room >= passage_tokens:
                break
        return spans

    def check(self, question: str, context: str, answers: Sequence[Range]) -> None:
        """Refuses what would be cut, or taught as having no answer. Most rows are too short to need tokenising."""
        config, most_asked = self.config, len(question.encode()) + EDGE_TOKENS
        may_be_cut = not config.max_question_length and most_asked > config.question_limit
        if may_be_cut and (asked := self._count(question)) > config.question_limit:
            raise BadRow(
                f"its question has {asked} tokens, and --seq-length {config.seq_length} has room for "
                f"{config.question_limit}. Shorten it, raise --seq-length, or cut it with --max-question-length"
            )
        texts, surely_fits = [context[start:end] for start, end in answers], self._room(most_asked) // 2 - EDGE_TOKENS
        if not texts or any(len(text.encode()) <= surely_fits or self._count(text) <= surely_fits for text in texts):
            return
        passage, asked = Tokens.of(context, self.tokenizer), self._count(question)
        spans = [passage.span(*answer) for answer in answers]
        if not any(held_by(window, spans) for window in self.windows(asked, len(passage))):
            length, room = min(end - first for first, end in spans), self._room(asked)
            remedy = (
                f"--doc-stride {room - length + 1} fits it"
                if length <= room
                else f"Shorten it, or give --seq-length {config.seq_length - room + length + config.doc_stride}"
            )
            raise BadRow(f"its answer has {length} tokens, and is whole in no window. {remedy}")

    def _count(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False))


def held_by(window: Range, answers: Sequence[Range]) -> Range | None:
    """The first answer that is whole in the window."""
    return next(((first, end) for first, end in answers if window[0] <= first < end <= window[1]), None)
