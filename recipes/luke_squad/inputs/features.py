"""Tokens, entities and windows for a whole file, built once and cached.

Each passage is tokenised once, however many questions and windows it has, and everything lies in flat arrays.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from tunebook import BadRow, cached_folder, digest, first_few, log, read_json, track, write_json
from tunebook.data import Selection

from ..config import Config
from ..model.pretrained import Pretrained
from .entities import Linker, read_candidates
from .reader import Mention, Question

VERSION = 3
WIDTHS = {"tokens": 3, "mentions": 3, "texts": 4, "questions": 4, "windows": 3}


@dataclass(frozen=True)
class Features:
    tokens: np.ndarray  # id, first character, end character
    mentions: np.ndarray  # first token, end token (within their text), entity id
    texts: np.ndarray  # first and end row in `tokens`, first and end row in `mentions`
    questions: np.ndarray  # its text, its passage's text, the answer's first and last token in the passage, or -1
    windows: np.ndarray  # question, first and end token in the passage

    def text(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """A text's rows of `tokens` and of `mentions`."""
        first_token, end_token, first_mention, end_mention = self.texts[number]
        return self.tokens[first_token:end_token], self.mentions[first_mention:end_mention]


def load_features(records: Selection[Question], pretrained: Pretrained, config: Config) -> Features:
    uses_entities = config.entities and pretrained.has_entities
    candidates = read_candidates(config.mention_candidates, config.encoding) if config.mention_candidates else None
    key = digest(
        (VERSION, records.fingerprint, config.ignore_fields, pretrained.tokenizer_digest),
        records.shares[0].file.reader.purpose,  # Only for training are answers' offsets looked for.
        (
            config.seq_length,
            config.doc_stride,
            config.max_question_length,
            pretrained.family.separators,
            pretrained.is_luke,
        ),
        uses_entities and (pretrained.entity_vocabulary, candidates, config.language),
    )
    built = False

    def build(partial: Path) -> None:
        nonlocal built
        built = True
        linker = Linker(pretrained.entity_vocabulary, candidates, config.language) if uses_entities else None
        features, warnings = build_features(records, pretrained, linker, config)
        for name, values in vars(features).items():
            np.save(partial / f"{name}.npy", values)
        write_json(partial / "warnings.json", warnings)

    folder = cached_folder("windows", key, build)
    if not built:
        log.info("using the cached windows of %s", records.path)
    for warning in read_json(folder / "warnings.json"):
        log.warning("%s: %s", records.path, warning)
    return Features(**{name: np.load(folder / f"{name}.npy") for name in WIDTHS})


def build_features(
    records: Selection[Question], pretrained: Pretrained, linker: Linker | None, config: Config
) -> tuple[Features, list[str]]:
    """With any warnings."""
    builder = _Builder(pretrained, linker, config)
    for index in track(range(len(records)), f"building windows for {records.path.name}", len(records)):
        with records.naming_row(index):
            builder.add_question(index, records[index])
    arrays = {name: np.frombuffer(builder.columns[name], dtype=np.int32).reshape(-1, WIDTHS[name]) for name in WIDTHS}
    return Features(**arrays), builder.warnings()


def window_spans(passage_tokens: int, room: int, stride: int) -> list[tuple[int, int]]:
    """Advancing by at most half the room, every answer of up to half the room is whole in some window."""
    spans = []
    for start in count(0, max(1, min(stride, room // 2))):
        spans.append((start, min(start + room, passage_tokens)))
        if start + room >= passage_tokens:
            break
    return spans


@dataclass(frozen=True)
class _Text:
    number: int
    starts: list[int]  # of each token, in characters
    ends: list[int]

    def token_span(self, start: int, end: int) -> tuple[int, int]:
        """The first and the end token that overlap these characters."""
        return bisect_right(self.ends, start), bisect_left(self.starts, end)


class _Builder:
    def __init__(self, pretrained: Pretrained, linker: Linker | None, config: Config) -> None:
        self.columns = {name: array("i") for name in WIDTHS}
        self._tokenizer, self._linker, self._config = pretrained.plain_tokenizer, linker, config
        self._special_tokens = pretrained.special_tokens
        self._last_passage: tuple[object, _Text] | None = None
        self._counts: Counter[str] = Counter()

    def _rows(self, name: str) -> int:
        return len(self.columns[name]) // WIDTHS[name]

    def _add_text(self, content: str, article: str, given: list[Mention] | None) -> _Text:
        encoding = self._tokenizer.encode(content, add_special_tokens=False)
        first_token, first_mention = self._rows("tokens"), self._rows("mentions")
        text = _Text(self._rows("texts"), [], [])
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # A token carries the space before its word. One that is all space ends up empty.
            text.starts.append(end - len(content[start:end].lstrip()))
            text.ends.append(end)
            self.columns["tokens"].extend((token, text.starts[-1], end))
        for start, end, entity in self._linker.link(content, article, given) if self._linker else ():
            self.columns["mentions"].extend((*text.token_span(start, end), entity))
        self.columns["texts"].extend((first_token, self._rows("tokens"), first_mention, self._rows("mentions")))
        return text

    def add_question(self, index: int, question: Question) -> None:
        passage_key = (question.context, question.title, question.context_entities)
        if not self._last_passage or self._last_passage[0] != passage_key:
            self._last_passage = passage_key, self._add_text(*passage_key)
        passage = self._last_passage[1]
        if not passage.starts:
            raise BadRow("the tokenizer drops every character of its context")
        asked = self._add_text(question.text, question.title, question.question_entities)

        first, end = -1, 0
        if question.answers and question.answer_start is not None:
            answer = question.answers[0]
            start = question.answer_start + len(answer) - len(answer.lstrip())
            first, end = passage.token_span(start, start + len(answer.strip()))
        self.columns["questions"].extend((asked.number, passage.number, first, end - 1))

        config = self._config
        room = config.seq_length - self._special_tokens - min(len(asked.starts), config.max_question_length)
        spans = window_spans(len(passage.starts), room, config.doc_stride)
        for span in spans:
            self.columns["windows"].extend((index, *span))
        if first >= 0 and not any(start <= first and end <= stop for start, stop in spans):
            self._counts["answer(s) fit no window; raise --seq-length"] += 1

    def warnings(self) -> list[str]:
        lines = [f"{number} {what}" for what, number in self._counts.items()]
        if self._linker and (titles := sorted(self._linker.unknown_titles)):
            lines.append(f"{len(titles)} entities are not in the vocabulary and were left out: {first_few(titles)}")
        if self._linker and (articles := sorted(self._linker.unknown_articles)):
            lines.append(f"{len(articles)} article(s) are not in --mention-candidates: {first_few(articles)}")
        return lines
