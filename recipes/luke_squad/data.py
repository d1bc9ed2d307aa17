"""Windows as samples."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunebook import InputError, digest, log, seeded
from tunebook.data import SUPERVISED_MARKS, PinnedRows, Sample, Selection, open_evaluation, open_training
from tunebook.hardware import to_device

from .config import Config
from .inputs.features import Features, load_features
from .inputs.reader import Question, question_ids, question_reader
from .loss import NO_TARGET
from .model.packing import pack
from .model.plain import pad
from .model.pretrained import Pretrained

WINDOWS_SAMPLED_FOR_LOG = 2000
USUAL_SHARE_OF_LONG_ANSWERS = 0.02
MOST_WINDOWS_OF_SHORT_PASSAGE = 4


@dataclass(kw_only=True)
class Window(Sample):
    question: int
    input_ids: np.ndarray  # [T]
    passage_at: int  # where the passage begins in `input_ids`
    offsets: np.ndarray  # [passage tokens, 2], characters in the context
    entities: np.ndarray  # [E, 3]: first position, end position, id
    answer: tuple[int, int]  # first and last position; both 0 if this window has no answer


class Windows:
    def __init__(
        self,
        records: Selection[Question],
        pretrained: Pretrained,
        config: Config,
        *,
        training: bool,
        features: Features | None = None,
    ) -> None:
        self.records, self.problems = records, records.problems
        self.uses_entities = config.entities and pretrained.has_entities
        self._pretrained, self._config = pretrained, config
        self._features = features or load_features(records, pretrained, config)
        self._windows = windows = _for_training(self._features, config) if training else self._features.windows
        if not len(windows) and len(records):
            raise InputError(f"no window of {records.path} holds an answer")
        self.sources = records.sources.of(windows[:, 0])
        self.fingerprint = digest(records.fingerprint, hashlib.sha256(windows[:, :3].tobytes()).hexdigest())
        if features is None:
            self._log_summary()

    @property
    def has_unanswerable(self) -> bool:
        """For training, in which every other question has a span."""
        return not self._features.questions[self._windows[:, 0], 2].all()

    @property
    def answer_lengths(self) -> np.ndarray:
        """In tokens, for each window that holds one."""
        first, end = self._windows[self._windows[:, 3] >= 0, 3:].T
        return end - first

    @cached_property
    def ids(self) -> list[str]:
        """Of the questions."""
        return question_ids(self.records)

    def log_long_answers(self, limit: int | None) -> None:
        """Source by source, since a tokenizer may need several tokens for one character of another language."""
        for number, name in enumerate(self.sources.names):
            lengths = self._features.questions[self.records.sources.numbers == number, 2]
            if limit and (too_long := int((lengths > limit).sum())):
                (log.warning if too_long > USUAL_SHARE_OF_LONG_ANSWERS * np.count_nonzero(lengths) else log.info)(
                    "%s: %d of %d answers have more tokens than --max-answer-length %d, and cannot be predicted whole. "
                    "All fit in --max-answer-length %d",
                    *(name, too_long, np.count_nonzero(lengths), limit, lengths.max()),
                )

    def _log_summary(self) -> None:
        path = self.records.path if len(self.sources.names) == 1 else " + ".join(self.sources.names)
        questions = len(np.unique(self._windows[:, 0]))
        log.info("%s: %d windows for %d of its %d questions", path, len(self), questions, len(self.records))
        if left_out := int(np.isin(self._features.windows[:, 0], self._windows[:, 0]).sum()) - len(self):
            log.info(
                "%s: %d windows without an answer are trained on, and %d left out (see --negative, --negative-ratio)",
                *(path, (self._windows[:, 3] < 0).sum(), left_out),
            )
        if self.uses_entities and len(self):
            indices = range(0, len(self), max(1, len(self) // WINDOWS_SAMPLED_FOR_LOG))
            counts = [len(self.load(index, 0).entities) for index in indices]
            log.info(
                "%s: %.1f entities per window; %.0f%% have none",
                path,
                np.mean(counts),
                100 * counts.count(0) / len(counts),
            )
            if not len(self._features.mentions):
                log.warning("%s: no entities were found, so LUKE reads it as RoBERTa would", path)

    def __len__(self) -> int:
        return len(self._windows)

    def cost(self, index: int) -> int:
        question, start, end = self._windows[index, :3]
        first_token, end_token = self._features.texts[self._features.questions[question, 0], :2]
        asked = min(end_token - first_token, self._config.question_limit)
        return int(asked + end - start + self._pretrained.special_tokens)

    def load(self, index: int, epoch: int) -> Window:
        config, tokenizer = self._config, self._pretrained.tokenizer
        question, start, end, first, answer_end = self._windows[index].tolist()
        asked_text, passage_text, _ = self._features.questions[question].tolist()
        asked, asked_mentions = self._features.text(asked_text)
        passage, passage_mentions = self._features.text(passage_text)

        notes = []
        cut_tokens = max(0, len(asked) - config.question_limit)
        if cut_tokens:
            notes.append(f"had its question cut to --max-question-length {config.question_limit}")
        asked = asked[: config.question_limit]
        opening, separator = [tokenizer.cls_token_id], [tokenizer.sep_token_id]
        before = np.concatenate([opening, asked[:, 0], separator * self._pretrained.family.separators])
        input_ids, passage_at = np.concatenate([before, passage[start:end, 0], separator]), len(before)
        shift = passage_at - start

        inside = (start <= passage_mentions[:, 0]) & (passage_mentions[:, 1] <= end)
        entities = np.concatenate(
            [
                asked_mentions[asked_mentions[:, 1] <= len(asked)] + np.array([1, 1, 0]),
                passage_mentions[inside] + np.array([shift, shift, 0]),
            ]
        )
        if len(entities) > config.max_entities:
            notes.append(f"had its entities cut to --max-entities {config.max_entities}")
        if (entities[:, 1] - entities[:, 0] > self._pretrained.max_mention_length).any():
            notes.append(f"had a mention cut to the model's {self._pretrained.max_mention_length} tokens")
        return Window(
            index=index,
            tokens=len(input_ids),
            cut_tokens=cut_tokens,
            notes=tuple(notes),
            question=question,
            input_ids=input_ids,
            passage_at=passage_at,
            offsets=passage[start:end, 1:],
            entities=entities[: config.max_entities],
            answer=(first + shift, answer_end - 1 + shift) if first >= 0 else (0, 0),
        )

    def collate(self, windows: Sequence[Window], device: torch.device) -> tuple[Any, torch.Tensor]:
        """The model's input and the targets [2, B]. A rank without samples gets one window that has no target."""
        targets = torch.tensor([window.answer for window in windows] or [(NO_TARGET, NO_TARGET)]).T
        windows, pretrained = windows or [self.load(0, 0)], self._pretrained
        words = [window.input_ids for window in windows]
        if not pretrained.is_luke:
            starts = [window.passage_at for window in windows] if pretrained.family.has_segments else None
            return pad(words, starts, pretrained.config.pad_token_id, device), to_device(targets, device)
        entities = [window.entities for window in windows] if self.uses_entities else None
        first_position = pretrained.config.pad_token_id + 1  # as RoBERTa counts
        return pack(words, entities, first_position, pretrained.max_mention_length, device), to_device(targets, device)

    def show(self, sample: Window) -> str:
        question, (first, last) = self.records[sample.question], sample.answer
        start, end = sample.offsets[0, 0], sample.offsets[-1, 1]
        if not first:
            return f"{question.text}\n{''.join(SUPERVISED_MARKS)} {question.context[start:end]}"
        left, right = sample.offsets[first - sample.passage_at, 0], sample.offsets[last - sample.passage_at, 1]
        answer = question.context[left:right].join(SUPERVISED_MARKS)
        return f"{question.text}\n{question.context[start:left]}{answer}{question.context[right:end]}"

    def identify(self, index: int) -> tuple[str, str]:
        number = int(self._windows[index, 0])
        return self.ids[number], digest(self.records[number].text, self.records[number].context)


def _for_training(features: Features, config: Config) -> np.ndarray:
    windows = features.windows
    if config.train_questions:
        with seeded(config.seed, "questions"):
            chosen = torch.randperm(len(features.questions))[: config.train_questions].numpy()
        windows = windows[np.isin(windows[:, 0], chosen)]
    question, has_answer = windows[:, 0], windows[:, 3] >= 0
    kept = has_answer | (features.questions[question, 2] == 0) | config.negative
    if config.negative_ratio is None:
        return windows[kept]
    with seeded(config.seed, "windows"):
        order = np.lexsort((torch.rand(len(windows)).numpy(), has_answer, question))
    # Among its question's windows, of which those without an answer come first.
    place = order.argsort() - question.searchsorted(question)
    wanted = np.ceil(config.negative_ratio * np.bincount(question, has_answer).clip(min=1))[question]
    is_long = np.bincount(question)[question] > MOST_WINDOWS_OF_SHORT_PASSAGE
    return windows[np.where(is_long, has_answer | (place < wanted), kept)]


def open_splits(
    config: Config, pretrained: Pretrained, pinned: PinnedRows | None = None
) -> tuple[Windows, Windows | None]:
    """The training data, and the evaluation data if there is any."""
    fit = pretrained.fit(config)
    records, held_out = open_training(
        config, question_reader(config, "offsets", fit), question_reader(config, "texts", fit), pinned=pinned
    )
    dataset = Windows(records, pretrained, config, training=True)
    return dataset, Windows(held_out, pretrained, config, training=False) if held_out else None


def open_windows(path: Path, pretrained: Pretrained, config: Config, *, training: bool) -> Windows:
    """Of one file."""
    if training:
        return open_splits(replace(config, data_path=path), pretrained)[0]
    reader = question_reader(config, "texts", pretrained.fit(config))
    records = open_evaluation(replace(config, eval_data_path=path), reader)
    return Windows(records, pretrained, config, training=False)
