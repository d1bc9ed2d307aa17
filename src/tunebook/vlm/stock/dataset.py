"""Exchanges as samples, through a model's own processor and template."""

from collections.abc import Collection
from typing import Any

import torch
from PIL import Image

from tunebook.conversations.answers import split_reasoning
from tunebook.conversations.reading import Conversation
from tunebook.core.errors import BadRow, InputError
from tunebook.core.files import digest
from tunebook.data.fields import TooLong
from tunebook.data.media import Media, media_digest
from tunebook.data.selection import Selection
from tunebook.data.white_level import with_white_level
from tunebook.settings.pages import StockConfig
from tunebook.vlm.inputs.lengths import require_fit
from tunebook.vlm.inputs.samples import STAND_IN, TextSample, paired
from tunebook.vlm.remote.requests import chat_request, messages_asked
from tunebook.vlm.stock.images import Prepared, estimate_tokens, prepare_images, stock_positions
from tunebook.vlm.stock.model import StockModel
from tunebook.vlm.stock.rows import Exchange
from tunebook.vlm.stock.template import Tokens

CHARACTERS_PER_TOKEN = 4
WITH_MARKS = 1.5  # At most so many times an image's own tokens, with the marks around its tiles.


class Exchanges:
    """A recipe may override `load_images`. Only training samples are held to --seq-length."""

    def __init__(self, records: Selection[Exchange], model: StockModel, config: StockConfig, *, training: bool) -> None:
        if training and len(records) and all(records[index].text == "" for index in range(len(records))):
            raise InputError(f"every text in {records.path} is empty")
        self.records, self.problems, self.sources = records, records.problems, records.sources
        self.model, self.training, self.config = model, training, with_white_level(config, records)
        self.white_level = self.config.white_level
        self.stop_tokens: Collection[int] = model.template.stop_tokens
        self.encoder = model.template.encoder
        self.fingerprint = digest(records.fingerprint, config.prompt, config.system)
        self.preprocessing: object = model.processor.to_dict(), config.dpi, self.white_level

    def __len__(self) -> int:
        return len(self.records)

    def cost(self, index: int) -> int:
        exchange = self.records[index]
        images = estimate_tokens(self.model.processor, exchange.sizes(self.config.dpi)) or len(exchange.images)
        return (images + exchange.text_bytes() // CHARACTERS_PER_TOKEN) * (2 if exchange.rejected else 1)

    def load_images(self, exchange: Exchange, epoch: int) -> list[Image.Image]:
        return exchange.load_images(self.config.dpi, self.white_level)

    def load(self, index: int, epoch: int) -> TextSample:
        with self.records.naming_row(index):
            exchange = self.records[index]
            images = prepare_images(self.model.processor, self.load_images(exchange, epoch))
            sample = self._sample(index, exchange.conversation, images)
            worse = exchange.conversation.rejected
            return paired(sample, self._sample(index, worse, images), training=self.training) if worse else sample

    def _sample(self, index: int, conversation: Conversation, images: Prepared) -> TextSample:
        tokens, limit = self.model.template.tokenise(conversation, images.texts), self.config.seq_length
        length = min(len(tokens.ids), limit) if self.training else len(tokens.ids)
        if length < len(tokens.ids):
            if not (self.config.cut_long_samples or conversation.is_cut):
                raise TooLong(len(tokens.ids), limit)
            if tokens.answers[0].start >= limit or self.model.skeleton.config.image_token_id in tokens.ids[limit:]:
                raise BadRow(f"its images and its prompt leave no answer within --seq-length {limit}")
        return self._cut(index, tokens, length, images)

    def _cut(self, index: int, tokens: Tokens, length: int, images: Prepared) -> TextSample:
        ids, supervised = torch.tensor(tokens.ids[:length]), torch.zeros(length, dtype=torch.bool)
        for answer in tokens.answers:
            supervised[answer.start : answer.stop] = True
        return TextSample(
            index=index,
            tokens=length,
            cut_tokens=len(tokens.ids) - length,
            count=int(supervised.sum()),
            notes=(f"was cut to --seq-length {self.config.seq_length}",) * (length < len(tokens.ids)),
            input_ids=ids,
            supervised=supervised,
            positions=stock_positions(self.model.skeleton.base_model, ids, images.media),
            prompt_length=min(tokens.prompt_length, length),
            media=images.media,
        )

    def stand_in(self, branches: frozenset[str]) -> TextSample:
        images = self.model.dummy if branches else Prepared([], {})
        ids = self.encoder.encode("".join([".", *images.texts, "."]))
        return self._cut(STAND_IN, Tokens(ids, [], len(ids)), len(ids), images)

    def pictures(self, index: int) -> list[tuple[str, Media]]:
        exchange = self.records[index]
        return [(f"image {exchange.cut}", image) for image in exchange.images]

    def answer_tokens(self, row: int) -> int:
        exchange = self.records[row]
        return len(self.model.template.tokenise(exchange.conversation, [""] * len(exchange.images)).answers[-1])

    def decode(self, tokens: list[int]) -> str:
        return self.model.template.answer(tokens)

    def encode(self, text: str) -> list[int]:
        return self.encoder.encode_any(text)

    def request(self, index: int) -> dict[str, Any]:
        exchange = self.records[index]
        return chat_request(messages_asked(exchange.conversation), self.load_images(exchange, 0))

    def answer_in(self, reply: str) -> str:
        return split_reasoning(reply)[1]

    def show(self, sample: TextSample) -> str:
        encoder = self.encoder
        return encoder.show_supervised(sample, encoder.decode([self.model.skeleton.config.image_token_id]))

    def identify(self, index: int) -> tuple[str, str]:
        exchange = self.records[index]
        return self.records.id(index), digest([*map(media_digest, exchange.images)], exchange.prompt, exchange.cut)


def check_exchange(exchange: Exchange, *, model: StockModel, config: StockConfig) -> None:
    """For a `Reader.check`: the template takes it, and it fits --seq-length."""
    sides = [*filter(None, (exchange.conversation, exchange.conversation.rejected))]
    texts = [len(model.template.tokenise(side, [""] * len(exchange.images)).ids) for side in sides if not side.is_cut]
    images = estimate_tokens(model.processor, exchange.sizes(config.dpi))

    def count() -> int:
        prepared = prepare_images(model.processor, exchange.load_images(config.dpi, config.white_level))
        return max(len(model.template.tokenise(side, prepared.texts).ids) for side in sides if not side.is_cut)

    require_fit(config.seq_length + 1 if images is None else max(texts) + int(WITH_MARKS * images), count, config)
