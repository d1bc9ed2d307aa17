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
USUAL_SHARE_OF_LONG_ANSWERS = 0.02  # English SQuAD stays below this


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
        self._features = features = features or load_features(records, pretrained, config)
        self.has_unanswerable = any(records[index].answers == [] for index in range(len(records)))

        windows = features.windows
        if training and config.train_questions:
            with seeded(config.seed, "questions"):
                chosen = torch.randperm(len(records))[: config.train_questions].numpy()
            windows = windows[np.isin(windows[:, 0], chosen)]
        if training and not config.negative:
            first, last = features.questions[windows[:, 0], 2:].T
            windows = windows[(first < 0) | ((windows[:, 1] <= first) & (last < windows[:, 2]))]
        if not len(windows) and len(records):
            raise InputError(f"no window of {records.path} holds an answer")
        self._windows, self.sources = windows, records.sources.of(windows[:, 0])
        self.fingerprint = digest(records.fingerprint, hashlib.sha256(windows.tobytes()).hexdigest())
        self._log_summary()
        self._log_long_answers()

    @cached_property
    def ids(self) -> list[str]:
        """Of the questions."""
        return question_ids(self.records)

    def _log_long_answers(self) -> None:
        """Source by source, since a tokenizer may need several tokens for one character of another language."""
        limit, (first, last) = self._config.max_answer_length, self._features.questions[:, 2:].T
        for number, name in enumerate(self.sources.names):
            lengths = (last - first + 1)[(first >= 0) & (self.records.sources.numbers == number)]
            if too_long := int((lengths > limit).sum()):
                (log.warning if too_long > USUAL_SHARE_OF_LONG_ANSWERS * len(lengths) else log.info)(
                    "%s: %d of %d answers have more tokens than --max-answer-length %d, and cannot be predicted whole. "
                    "99%% fit in --max-answer-length %d",
                    *(name, too_long, len(lengths), limit, np.percentile(lengths, 99, method="higher")),
                )

    def _log_summary(self) -> None:
        path = self.records.path if len(self.sources.names) == 1 else " + ".join(self.sources.names)
        questions = len(np.unique(self._windows[:, 0]))
        log.info("%s: %d windows for %d of its %d questions", path, len(self), questions, len(self.records))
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
        question, start, end = self._windows[index]
        first_token, end_token = self._features.texts[self._features.questions[question, 0], :2]
        asked = min(end_token - first_token, self._config.max_question_length)
        return int(asked + end - start + self._pretrained.special_tokens)

    def load(self, index: int, epoch: int) -> Window:
        config, tokenizer = self._config, self._pretrained.tokenizer
        question, start, end = self._windows[index].tolist()
        asked_text, passage_text, first, last = self._features.questions[question].tolist()
        asked, asked_mentions = self._features.text(asked_text)
        passage, passage_mentions = self._features.text(passage_text)

        notes = []
        cut_tokens = max(0, len(asked) - config.max_question_length)
        if cut_tokens:
            notes.append(f"had its question cut to --max-question-length {config.max_question_length}")
        asked = asked[: config.max_question_length]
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
            answer=(first + shift, last + shift) if start <= first and last < end else (0, 0),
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


def open_splits(
    config: Config, pretrained: Pretrained, pinned: PinnedRows | None = None
) -> tuple[Windows, Windows | None]:
    """The training data, and the evaluation data if there is any."""
    records, held_out = open_training(
        config, question_reader(config, "offsets"), question_reader(config, "texts"), pinned=pinned
    )
    dataset = Windows(records, pretrained, config, training=True)
    return dataset, Windows(held_out, pretrained, config, training=False) if held_out else None


def open_windows(path: Path, pretrained: Pretrained, config: Config, *, training: bool) -> Windows:
    """Of one file, for use from Python."""
    if training:
        return open_splits(replace(config, data_path=path), pretrained)[0]
    records = open_evaluation(replace(config, eval_data_path=path), question_reader(config, "texts"))
    return Windows(records, pretrained, config, training=False)
