"""Tokens, entities and windows for a whole file, built once and cached.

Each passage is tokenised once, however many questions and windows it has, and everything lies in flat arrays.
"""

from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tunebook import BadRow, cached_folder, digest, first_few, log, read_json, track, write_json
from tunebook.data import Selection

from ..config import Config
from ..model.pretrained import Pretrained
from .entities import Linker
from .reader import Mention, Question
from .windows import Range, Tokens, held_by

VERSION = 4
WIDTHS = {"tokens": 3, "mentions": 3, "texts": 4, "questions": 3, "windows": 5}
NO_ANSWER = -1, -1


@dataclass(frozen=True)
class Features:
    tokens: np.ndarray  # id, first character, end character
    mentions: np.ndarray  # first token, end token (within their text), entity id
    texts: np.ndarray  # first and end row in `tokens`, first and end row in `mentions`
    questions: np.ndarray  # its text, its passage's text, the tokens of its shortest answer or 0
    windows: np.ndarray  # question, first and end token in the passage, and those of the answer in it, or -1

    def text(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """A text's rows of `tokens` and of `mentions`."""
        first_token, end_token, first_mention, end_mention = self.texts[number]
        return self.tokens[first_token:end_token], self.mentions[first_mention:end_mention]


def load_features(records: Selection[Question], pretrained: Pretrained, config: Config) -> Features:
    uses_entities = config.entities and pretrained.has_entities
    key = digest(
        (VERSION, records.fingerprint, config.ignore_fields, pretrained.tokenizer_digest),
        records.shares[0].file.reader.purpose,  # Only for training are answers' offsets looked for.
        (
            config.seq_length,
            config.doc_stride,
            config.question_limit,
            pretrained.family.separators,
            pretrained.is_luke,
        ),
        uses_entities and (pretrained.entity_vocabulary, pretrained.candidates, config.language),
    )
    built = False

    def build(partial: Path) -> None:
        nonlocal built
        built = True
        features, warnings = build_features(records, pretrained, pretrained.linker(config), config)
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
    builder.share_answers()
    arrays = {name: np.frombuffer(builder.columns[name], dtype=np.int32).reshape(-1, WIDTHS[name]) for name in WIDTHS}
    return Features(**arrays), builder.warnings()


class _Builder:
    def __init__(self, pretrained: Pretrained, linker: Linker | None, config: Config) -> None:
        self.columns = {name: array("i") for name in WIDTHS}
        self._fit, self._linker = pretrained.fit(config), linker
        self._last_passage: tuple[object, int, Tokens] | None = None
        # By the hash of a question and its passage: its answers, and the rows of the windows that hold none.
        self._answers = defaultdict[int, list[Range]](list)
        self._empty_windows = defaultdict[int, list[int]](list)

    def _rows(self, name: str) -> int:
        return len(self.columns[name]) // WIDTHS[name]

    def _add_text(self, content: str, article: str, given: list[Mention] | None) -> tuple[int, Tokens]:
        tokens = Tokens.of(content, self._fit.tokenizer)
        first_token, first_mention = self._rows("tokens"), self._rows("mentions")
        for token in zip(tokens.ids, tokens.starts, tokens.ends, strict=True):
            self.columns["tokens"].extend(token)
        for start, end, entity in self._linker.link(content, article, given) if self._linker else ():
            self.columns["mentions"].extend((*tokens.span(start, end), entity))
        self.columns["texts"].extend((first_token, self._rows("tokens"), first_mention, self._rows("mentions")))
        return self._rows("texts") - 1, tokens

    def add_question(self, index: int, question: Question) -> None:
        passage_key = (question.context, question.title, question.context_entities)
        if not self._last_passage or self._last_passage[0] != passage_key:
            self._last_passage = passage_key, *self._add_text(*passage_key)
        _, passage_number, passage = self._last_passage
        if not passage:
            raise BadRow("the tokenizer drops every character of its context")
        asked_number, asked = self._add_text(question.text, question.title, question.question_entities)

        answers = [passage.span(*span) for span in question.answer_spans]
        shortest = min((max(1, end - first) for first, end in answers), default=0)
        self.columns["questions"].extend((asked_number, passage_number, shortest))
        key, windows = hash((question.text, question.context)), self._fit.windows(len(asked), len(passage))
        if len(windows) > 1:
            self._answers[key] += answers
        for window in windows:
            held = held_by(window, answers)
            if answers and not held:
                self._empty_windows[key].append(self._rows("windows"))
            self.columns["windows"].extend((index, *window, *(held or NO_ANSWER)))

    def share_answers(self) -> None:
        """A table may give a question's answers in a row each. No row may teach that another's window has none."""
        windows = np.frombuffer(self.columns["windows"], dtype=np.int32).reshape(-1, WIDTHS["windows"])
        for key, rows in self._empty_windows.items():
            for row in rows:
                windows[row, 3:] = held_by(tuple(windows[row, 1:3].tolist()), self._answers[key]) or NO_ANSWER

    def warnings(self) -> list[str]:
        lines = []
        if self._linker and (titles := sorted(self._linker.unknown_titles)):
            lines.append(f"{len(titles)} entities are not in the vocabulary and were left out: {first_few(titles)}")
        if self._linker and (articles := sorted(self._linker.unknown_articles)):
            lines.append(
                f"{len(articles)} article(s) are not in --mention-candidates, "
                f"and take the mentions that all its articles agree on: {first_few(articles)}"
            )
        return lines
