"""Conversations as training samples."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from transformers import AutoProcessor

from tunebook import BadRow, InputError, digest, log
from tunebook.conversations import split_reasoning
from tunebook.data import (
    FeatureCache,
    Media,
    PinnedRows,
    Selection,
    TooLong,
    load_image,
    media_digest,
    open_training,
    require_readable,
    with_training_defaults,
    with_white_level,
)
from tunebook.extraction import with_schema
from tunebook.sources import Source
from tunebook.vlm import (
    STAND_IN,
    Conversation,
    TextSample,
    View,
    cached_pictures,
    chat_request,
    join_media,
    messages_asked,
    paired,
    with_room_for_answers,
    without_defaults,
)

from .config import Config
from .inputs.boxes import with_boxes_written
from .inputs.chat import Chat
from .inputs.fitting import (
    TOKEN_AREA,
    Size,
    check_row,
    largest_area,
    pictures_of,
    shrunk,
    text_length,
    text_tokens,
    tokens_within,
)
from .inputs.media import PLACEHOLDER, Encoded, MediaEncoder
from .inputs.reader import FURTHER_SAMPLES, make_reader, samples_of, text_bytes
from .inputs.scoring import judge_of, reference_of
from .inputs.turns import Tokens, row_thinks, without_context_answers, without_stop_token
from .model.parts import load_config

CHARACTERS_PER_TOKEN = 4
SAMPLES_FOR_LIMITS = 64
PIXEL_SETTINGS = ("min_pixels", "max_pixels", "dpi", "white_level", "video_fps", "video_max_frames", "video_max_tokens")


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
    """Only training samples are held to --seq-length, and only there may a row give several."""

    def __init__(self, records: Selection[Conversation], processor: Any, config: Config, *, training: bool) -> None:
        self.config = config = with_white_level(config, records)
        self.chat, self.media = Chat(processor, thinking=config.thinking), MediaEncoder(processor, config)
        self.stop_tokens: Collection[int] = self.chat.stop_tokens
        self.encoder = self.chat.encoder
        self._processor, self.training, self.white_level = processor, training, config.white_level
        self.cache: FeatureCache | None = None
        self.preprocessing: object = processor.to_dict(), config.values(PIXEL_SETTINGS)
        self._rows = np.repeat(np.arange(len(records)), 1 + records.numbers(FURTHER_SAMPLES) * training)
        self.records, self.sources, self.problems = records, records.sources.of(self._rows), records.problems
        self.fingerprint = records.fingerprint if len(self) == len(records) else digest(records.fingerprint, len(self))

    def __len__(self) -> int:
        return len(self._rows)

    def _conversation(self, index: int) -> Conversation:
        conversation = with_boxes_written(self.records[row := int(self._rows[index])])
        return (
            samples_of(conversation, self.config)[index - self._rows.searchsorted(row)]
            if self.training
            else conversation
        )

    def cost(self, index: int) -> int:
        conversation = self._conversation(index)
        media = sum(self.media.estimate_tokens(*item) for item in _media_of(conversation))
        sides = filter(None, (conversation, conversation.rejected))
        return sum(media + len(str(side.messages)) // CHARACTERS_PER_TOKEN for side in sides)

    def answer_tokens(self, row: int) -> int:
        sides = samples_of(with_boxes_written(self.records[row]), self.config)
        return max(len(text_tokens(self.chat, side).answers[-1]) for side in sides)

    def fitted(self, index: int) -> tuple[Conversation, list[Size], int | None]:
        """With its images' limits and sizes, and the area to which --seq-length has held them, if it has."""
        conversation, config, area = self._conversation(index), self.config, None
        pictures = pictures_of(conversation, self.media, config)
        may_exceed = pictures and text_bytes(conversation) + tokens_within(pictures, None) > config.seq_length
        if may_exceed and self.training and not config.cut_long_samples:
            area = largest_area(pictures, config.seq_length - text_length(self.chat, conversation))
        return *shrunk(conversation, pictures, area), area

    def load(self, index: int, epoch: int) -> TextSample:
        with self.records.naming_row(int(self._rows[index])):
            conversation, sizes, _ = self.fitted(index)
            if cached := cached_pictures(self, index):
                encoded = [(self.chat.encoder.decode(ids), inputs) for ids, inputs in cached]
            else:
                encoded = [self.media.encode(*item) for item in _media_of(conversation)]
            sample = self._sample(index, self._tokens(conversation, encoded), encoded)
            sample.image_scale = min((size.scale for size in sizes), default=1.0)
            if not (worse := conversation.rejected):
                return sample
            rejected = self._sample(index, self._tokens(worse, encoded), encoded, may_cut=worse.is_cut)
            return paired(sample, rejected, training=self.training)

    def _tokens(self, conversation: Conversation, encoded: list[Encoded]) -> Tokens:
        text = self.chat.render(conversation)
        if len(PLACEHOLDER.findall(text)) != len(encoded):
            raise BadRow("the chat template does not place all of its images and videos")
        expansions = iter(encoded)
        tokens = self.chat.tokenise(conversation, PLACEHOLDER.sub(lambda _: next(expansions)[0], text))
        tokens = without_context_answers(tokens, conversation)
        return without_stop_token(tokens) if conversation.is_cut else tokens

    def _sample(self, index: int, tokens: Tokens, encoded: list[Encoded], *, may_cut: bool = False) -> TextSample:
        length, notes = len(tokens.ids), []
        if self.training and index != STAND_IN and length > self.config.seq_length:
            if not (may_cut or self.config.cut_long_samples):
                raise TooLong(length, self.config.seq_length)
            length = self._cut_length(tokens)
            notes.append(f"was cut to --seq-length {self.config.seq_length}")
        if tokens.dropped_reasoning and self.training:
            notes.append("lost reasoning: thinking is off for it, or it is in an earlier turn that gets no sample")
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
            count=targets if self.config.loss_type == "token" or not self.training else min(1, targets),
            notes=tuple(notes),
            input_ids=torch.tensor(ids),
            supervised=supervised,
            positions=self.media.positions(ids, media),
            prompt_length=tokens.prompt_length,
            media=media,
        )

    def _cut_length(self, tokens: Tokens) -> int:
        """Ends at the last supervised token that fits. Answers hold no images, so none is split."""
        limit = self.config.seq_length
        ends = [min(answer.stop, limit) for answer in tokens.answers if answer.start < limit]
        if not ends:
            raise BadRow(
                f"its first answer starts at token {tokens.answers[0].start + 1}, beyond --seq-length {limit}. "
                "Raise that, or lower --max-pixels"
            )
        return ends[-1]

    def pictures(self, index: int) -> list[tuple[str, Media]]:
        """The cache tells them apart by kind and content, so the kind says how each is seen."""
        try:
            conversation = self.fitted(index)[0]
        except BadRow:  # Loading it says so.
            return []
        return [
            (_cache_kind(kind, conversation.views.get(n)), media) for n, (kind, media) in enumerate(conversation.media)
        ]

    def picture_sample(self, index: int, position: int) -> TextSample:
        with self.records.naming_row(int(self._rows[index])):
            return self._unsupervised("", [self.media.encode(*_media_of(self.fitted(index)[0])[position])])

    def stand_in(self, branches: frozenset[str]) -> TextSample:
        return self._unsupervised(".", [self.media.smallest()] if branches else [])

    def _unsupervised(self, text: str, encoded: list[Encoded]) -> TextSample:
        ids = self.chat.encoder.encode(text + "".join(expansion for expansion, _ in encoded))
        return self._sample(STAND_IN, Tokens(ids, [], len(ids)), encoded)

    def request(self, index: int) -> dict[str, Any]:
        """For --server, whose own processor sizes the images."""
        conversation, options = self._conversation(index), self.config.values(("dpi", "white_level"))
        messages = messages_asked(conversation)
        images = [load_image(media, square_pixels=True, **options) for _, media in conversation.media]
        mode = {"enable_thinking": row_thinks(conversation, self.config.thinking)}
        return chat_request(messages, images) | {"chat_template_kwargs": mode}

    def decode(self, tokens: list[int]) -> str:
        return split_reasoning(self.chat.encoder.decode(tokens))[1]

    def show(self, sample: TextSample) -> str:
        return self.chat.encoder.show_supervised(sample, self._processor.image_token)

    def identify(self, index: int) -> tuple[str, str]:
        conversation = self.records[row := int(self._rows[index])]
        asked = [message for message in conversation.messages if message["role"] != "assistant"]
        return self.records.id(row), digest(asked, [*map(media_digest, conversation.files())])


def _media_of(conversation: Conversation) -> list[tuple[Any, ...]]:
    """The arguments of `MediaEncoder.encode`: each one's kind, its file, and its `View` if the row gives one."""
    views = conversation.views
    return [(*item, views[n]) if n in views else item for n, item in enumerate(conversation.media)]


def _cache_kind(kind: str, view: View | None) -> str:
    return digest(kind, asdict(view) | {"frames": [*map(media_digest, view.frames)]}) if view else kind


def _limits_as_trained(dataset: Conversations) -> dict[str, Any]:
    """Where --seq-length has shrunk images or videos, evaluation and prediction get the most that it had room for."""
    config, most, is_held = dataset.config, {"image": 0, "video": 0}, set[str]()
    for index in np.random.RandomState(0).permutation(len(dataset))[:SAMPLES_FOR_LIMITS].tolist():
        with suppress(BadRow):  # It is reported when it is loaded.
            conversation, sizes, area = dataset.fitted(index)
            used = sum(size.tokens + size.marks for size in sizes)
            spare = config.seq_length - text_length(dataset.chat, conversation) - used if sizes else 0
            for (kind, _), size in zip(conversation.media, sizes, strict=True):
                most[kind] = max(most[kind], size.tokens + max(0, spare))
                is_held.update([kind] if area else [])
    own = {kind: dataset.media.most_tokens(kind) for kind in most} if is_held else {}
    limits = (
        {"video_max_tokens": min(most["video"], own["video"]) if "video" in is_held else own["video"]} if own else {}
    )
    if "image" in is_held and most["image"] < own["image"]:
        limits["max_pixels"] = max(most["image"] * TOKEN_AREA, config.min_pixels or 0)
    return {name: limit for name, limit in limits.items() if name in config.left_to_data}


def open_splits(
    config: Config, source: Source, pinned: PinnedRows | None = None
) -> tuple[Conversations, Conversations | None, Config]:
    """The training data, the evaluation data if there is any, and the config with what they have decided."""
    processor = load_processor(config, source)
    check = partial(
        check_row, chat=Chat(processor, thinking=config.thinking), media=MediaEncoder(processor, config), config=config
    )
    reader = make_reader(config, training=True)
    reader = replace(reader, check=check, purpose=f"{reader.purpose} {source.setup_digest(config)}")
    records, others = open_training(config, reader, make_reader(config), pinned=pinned)
    if (decided := with_schema(config, records, reference_of)).schema != config.schema:
        config, records = decided, records.read_by(make_reader(decided, training=True))
        others = others and require_readable(others.read_by(make_reader(config)))
    dataset, held_out = Conversations(records, processor, config, training=True), None
    if limits := _limits_as_trained(dataset):
        log.info("evaluation and prediction get what training has room for: %s", limits)
    config = replace(dataset.config, **limits)
    judge_of(records, config, dataset.chat).rehearse(training=True)
    if others is not None:
        others, as_trained = with_training_defaults(others, records, config, make_reader)
        held_out = Conversations(others, processor, as_trained, training=False)
        judge_of(others, config, dataset.chat).rehearse(training=False)
    return dataset, held_out, with_room_for_answers(config, dataset, held_out)
