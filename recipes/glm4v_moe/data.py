"""Conversations as training samples."""

from dataclasses import asdict, replace
from itertools import accumulate
from typing import Any

import torch
from transformers import AutoProcessor

from tunebook import BadRow, InputError, digest
from tunebook.data import (
    FeatureCache,
    Media,
    PinnedRows,
    Selection,
    media_digest,
    open_training,
    with_training_defaults,
)
from tunebook.sources import Source
from tunebook.vlm import STAND_IN, Conversation, TextSample, View, cached_pictures, join_media, paired

from .config import Config
from .inputs.boxes import with_boxes_written
from .inputs.chat import Chat
from .inputs.media import PLACEHOLDER, Encoded, MediaEncoder
from .inputs.reader import make_reader
from .inputs.turns import Tokens
from .model.parts import load_config
from .model.serving import without_defaults

CHARACTERS_PER_TOKEN = 4


def load_processor(config: Config, source: Source) -> Any:
    model_config, folder = load_config(source), source.processor_folder(config)
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} has no usable processor ({str(error).splitlines()[0]})") from None
    if getattr(processor, "image_token_id", None) != model_config.image_token_id:
        raise InputError(f"the processor in {folder} does not belong to this model: their image tokens differ")
    source.check_vocabulary(processor.tokenizer.get_vocab(), model_config.text_config.vocab_size)
    templates = processor.chat_template
    processor.chat_template = without_defaults(
        (templates.get("default") if isinstance(templates, dict) else templates) or ""
    )
    return processor


class Conversations:
    """Only training samples are cut to --seq-length."""

    def __init__(self, records: Selection[Conversation], processor: Any, config: Config, *, training: bool) -> None:
        self.chat = Chat(processor, thinking=config.thinking)
        self._media = MediaEncoder(processor, config)
        self._processor, self._config, self.training = processor, config, training
        self.cache: FeatureCache | None = None
        limits = config.min_pixels, config.max_pixels, config.dpi, config.video_fps, config.video_max_frames
        self.preprocessing: object = processor.to_dict(), limits
        self.records, self.sources = records, records.sources
        self.fingerprint, self.problems = records.fingerprint, records.problems

    def __len__(self) -> int:
        return len(self.records)

    def cost(self, index: int) -> int:
        conversation = self.records[index]
        media = sum(self._media.estimate_tokens(*item) for item in _media_of(conversation))
        sides = filter(None, (conversation, conversation.rejected))
        return sum(media + len(str(side.messages)) // CHARACTERS_PER_TOKEN for side in sides)

    def load(self, index: int, epoch: int) -> TextSample:
        with self.records.naming_row(index):
            conversation = self.records[index]
            if cached := cached_pictures(self, index):
                encoded = [(self.chat.encoder.decode(ids), inputs) for ids, inputs in cached]
            else:
                encoded = [self._media.encode(*item) for item in _media_of(conversation)]
            sample = self._sample(index, self._tokens(conversation, encoded), encoded)
            if not conversation.rejected:
                return sample
            rejected = self._sample(index, self._tokens(conversation.rejected, encoded), encoded)
            return paired(sample, rejected, training=self.training)

    def _tokens(self, conversation: Conversation, encoded: list[Encoded]) -> Tokens:
        conversation = with_boxes_written(conversation)
        text = self.chat.render(conversation)
        if len(PLACEHOLDER.findall(text)) != len(encoded):
            raise BadRow("the chat template does not place all of its images and videos")
        expansions = iter(encoded)
        tokens = self.chat.tokenise(conversation, PLACEHOLDER.sub(lambda _: next(expansions)[0], text))
        tokens = _without_context_answers(tokens, conversation)
        return _without_stop_token(tokens) if conversation.is_cut else tokens

    def _sample(self, index: int, tokens: Tokens, encoded: list[Encoded]) -> TextSample:
        length, notes = len(tokens.ids), []
        if self.training and index != STAND_IN and length > self._config.seq_length:
            length = self._cut_length(tokens)
            notes.append(f"was cut to --seq-length {self._config.seq_length}")
        if tokens.dropped_reasoning:
            notes.append("lost reasoning: only the last turn keeps it, and only in thinking mode")
        ids = tokens.ids[:length]
        supervised = torch.zeros(length, dtype=torch.bool)
        for answer in tokens.answers:
            supervised[answer.start : answer.stop] = True

        ends = accumulate(text.count(self._processor.image_token) for text, _ in encoded)
        image_tokens = ids.count(self._processor.image_token_id)
        kept = [inputs for (_, inputs), end in zip(encoded, ends, strict=True) if end <= image_tokens]
        media = join_media(kept)
        targets = int(supervised.sum())
        return TextSample(
            index=index,
            tokens=length,
            cut_tokens=len(tokens.ids) - length,
            count=targets if self._config.loss_type == "token" or not self.training else min(1, targets),
            notes=tuple(notes),
            input_ids=torch.tensor(ids),
            supervised=supervised,
            positions=self._media.positions(ids, media),
            prompt_length=tokens.prompt_length,
            media=media,
        )

    def _cut_length(self, tokens: Tokens) -> int:
        """Ends at the last supervised token that fits. Answers hold no images, so none is split."""
        limit = self._config.seq_length
        ends = [min(answer.stop, limit) for answer in tokens.answers if answer.start < limit]
        if not ends:
            raise BadRow(
                f"its first answer starts at token {tokens.answers[0].start + 1}, beyond --seq-length {limit}. "
                "Raise that, or lower --max-pixels"
            )
        return ends[-1]

    def pictures(self, index: int) -> list[tuple[str, Media]]:
        """The cache tells them apart by kind and content, so the kind says how each is seen."""
        conversation = self.records[index]
        return [
            (_cache_kind(kind, conversation.views.get(n)), media) for n, (kind, media) in enumerate(conversation.media)
        ]

    def picture_sample(self, index: int, position: int) -> TextSample:
        with self.records.naming_row(index):
            return self._unsupervised("", [self._media.encode(*_media_of(self.records[index])[position])])

    def stand_in(self, branches: frozenset[str]) -> TextSample:
        return self._unsupervised(".", [self._media.smallest()] if branches else [])

    def _unsupervised(self, text: str, encoded: list[Encoded]) -> TextSample:
        ids = self.chat.encoder.encode(text + "".join(expansion for expansion, _ in encoded))
        return self._sample(STAND_IN, Tokens(ids, [], len(ids)), encoded)

    def show(self, sample: TextSample) -> str:
        return self.chat.encoder.show_supervised(sample, self._processor.image_token)

    def identify(self, index: int) -> tuple[str, str]:
        conversation = self.records[index]
        asked = [message for message in conversation.messages if message["role"] != "assistant"]
        images = [(kind, media_digest(media)) for kind, media in self.pictures(index)]
        return self.records.id(index), digest(asked, images)


def _media_of(conversation: Conversation) -> list[tuple[Any, ...]]:
    """The arguments of `MediaEncoder.encode`: each one's kind, its file, and its `View` if the row gives one."""
    views = conversation.views
    return [(*item, views[n]) if n in views else item for n, item in enumerate(conversation.media)]


def _cache_kind(kind: str, view: View | None) -> str:
    return digest(kind, asdict(view) | {"frames": [*map(media_digest, view.frames)]}) if view else kind


def _without_context_answers(tokens: Tokens, conversation: Conversation) -> Tokens:
    """The sample then ends with its last supervised answer, which is also the one that evaluation generates."""
    if not conversation.unsupervised:
        return tokens
    places = [place for place, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    answers = [
        each for place, each in zip(places, tokens.answers, strict=True) if place not in conversation.unsupervised
    ]
    return replace(tokens, ids=tokens.ids[: answers[-1].stop], answers=answers, prompt_length=answers[-1].start)


def _without_stop_token(tokens: Tokens) -> Tokens:
    """An answer that was cut did not end there. To reject its stop token would teach the model not to stop."""
    *earlier, last = tokens.answers
    return replace(tokens, ids=tokens.ids[: last.stop - 1], answers=[*earlier, last[:-1]])


def open_splits(
    config: Config, source: Source, pinned: PinnedRows | None = None
) -> tuple[Conversations, Conversations | None]:
    """The training data, and the evaluation data if there is any."""
    processor = load_processor(config, source)
    records, held_out = open_training(config, make_reader(config, training=True), make_reader(config), pinned=pinned)
    dataset = Conversations(records, processor, config, training=True)
    if held_out is None:
        return dataset, None
    held_out, config = with_training_defaults(held_out, records, config, make_reader)
    return dataset, Conversations(held_out, processor, config, training=False)
