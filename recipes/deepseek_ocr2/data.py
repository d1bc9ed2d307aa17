"""Pages as training samples: BOS, the prompt with its image tokens, the text, EOS."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from tunebook import BadRow, InputError, digest
from tunebook.data import (
    FeatureCache,
    Media,
    PinnedRows,
    Selection,
    TooLong,
    media_digest,
    with_training_defaults,
    with_white_level,
)
from tunebook.vlm import (
    STAND_IN,
    Page,
    TextEncoder,
    TextSample,
    cached_pictures,
    chat_request,
    join_media,
    paired,
    require_fit,
    with_room_for_answers,
)

from .config import Config
from .inputs.augment import add_scan_faults
from .inputs.pages import FORMAT
from .model.published import IMAGE_TOKEN

ROLE_TOKENS = ("<|User|>", "<|Assistant|>", "<｜User｜>", "<｜Assistant｜>")
PIXELS_PER_PATCH = 64  # SAM's 16, halved twice
SMALL_QUERIES, LARGE_QUERIES = 144, 256
CHARACTERS_PER_TOKEN = 3


def view_tokens(side: int) -> int:
    """The encoder's own rule. The processor counts (side / 64)^2, which agrees only at 768 and 1024."""
    return SMALL_QUERIES if (-(-side // PIXELS_PER_PATCH)) ** 2 <= SMALL_QUERIES else LARGE_QUERIES


def image_tokens(side: int, tiles: int, tile_side: int) -> int:
    """The tiles, the global view and the separator."""
    return tiles * view_tokens(tile_side) + view_tokens(side) + 1


def centre_as_published(view: torch.Tensor, size: tuple[int, int]) -> None:
    """Of an odd margin, transformers rounds the half down. DeepSeek trained with Pillow, which rounds it to even."""
    margin = view.shape[-1] - round(min(size) * (view.shape[-1] / max(size)))
    if round(margin / 2) > margin // 2:
        view.copy_(view.roll(1, dims=-2 if size[0] > size[1] else -1))  # [3, side, side]; the last line is margin


def control_tokens(tokenizer: Any) -> list[str]:
    """Layout and table markup is made of special tokens too, and stays markup."""
    return [*filter(None, (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, IMAGE_TOKEN, *ROLE_TOKENS))]


def make_encoder(processor: Any) -> TextEncoder:
    return TextEncoder(processor.tokenizer, control_tokens(processor.tokenizer))


class Pages:
    """Only training samples are held to --seq-length."""

    def __init__(self, records: Selection[Page], processor: Any, config: Config, *, training: bool) -> None:
        if training and len(records) and all(records[index].text == "" for index in range(len(records))):
            raise InputError(f"every text in {records.path} is empty")
        self.records, self.problems, self.sources = records, records.problems, records.sources
        self.fingerprint = digest(records.fingerprint, config.prompt)
        self._preprocessor, self.training = processor.image_processor, training
        self.config = with_white_level(config, records)
        self.white_level = self.config.white_level
        self.cache: FeatureCache | None = None
        self.preprocessing: object = (
            self._preprocessor.to_dict(),
            processor.image_token_id,
            config.dpi,
            self.white_level,
        )
        tokenizer = processor.tokenizer
        self.start_token, self.stop_token = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._image_token = processor.image_token_id
        self.encoder = make_encoder(processor)
        self.stop_tokens: Collection[int] = [self.stop_token]

    def __len__(self) -> int:
        return len(self.records)

    def _image_tokens(self, tiles: int) -> int:
        return image_tokens(self._preprocessor.size["height"], tiles, self._preprocessor.tile_size)

    def cost(self, index: int) -> int:
        page = self.records[index]
        images = _tokens_of_images(page, self._preprocessor, self.config.dpi)
        texts = [page.text or "", *([page.rejected.text] if page.rejected else [])]
        return sum(images + len(text) // CHARACTERS_PER_TOKEN for text in texts)

    def answer_tokens(self, row: int) -> int:
        return len(self.encoder.encode(self.encoder.shield(self.records[row].text or ""))) + 1

    def load(self, index: int, epoch: int) -> TextSample:
        with self.records.naming_row(index):
            page = self.records[index]
            media = self._media(page, index, epoch)
            sample = self._sample(index, media, page.prompt, page.text)
            if not page.rejected:
                return sample
            # A text that was cut did not end there. To reject an end token would teach the model not to stop.
            rejected = self._sample(index, media, page.prompt, page.rejected.text, stops=not page.rejected.is_cut)
            return paired(sample, rejected, training=self.training)

    def _media(self, page: Page, index: int, epoch: int) -> dict[str, torch.Tensor]:
        if cached := cached_pictures(self, index):
            return join_media([inputs for _, inputs in cached])
        images = page.load_images(self.config.dpi, self.white_level)
        if self.training and self.config.augment:
            generator = np.random.default_rng([self.config.seed, epoch, index])
            has_boxes = "<|det|>" in f"{page.prompt}{page.text}"
            images = [add_scan_faults(image, generator, may_rotate=not has_boxes) for image in images]
        return self._views(images)

    def pictures(self, index: int) -> list[tuple[str, Media]]:
        page = self.records[index]  # The kind is part of the cache's key, where the lines of one image must differ.
        return [(f"image {page.cut}" if page.cut else "image", image) for image in page.images]

    def picture_sample(self, index: int, position: int) -> TextSample:
        with self.records.naming_row(index):
            page = self.records[index]
            alone = replace(page, images=[page.images[position]])
            return self._sample(
                STAND_IN, self._views(alone.load_images(self.config.dpi, self.white_level)), IMAGE_TOKEN, None
            )

    def _views(self, images: list[Image.Image]) -> dict[str, torch.Tensor]:
        side = self._preprocessor.size["height"]
        if thin := [image.size for image in images if max(image.size) >= 2 * side * min(image.size)]:
            raise BadRow(f"its image is {thin[0][0]} x {thin[0][1]}, which leaves under a pixel in a view of {side}")
        views = dict(self._preprocessor(images=images, return_tensors="pt")) if images else {}
        for view, image in zip(views.get("pixel_values", ()), images, strict=True):
            centre_as_published(view, image.size)
        return views

    def _sample(
        self, index: int, media: dict[str, torch.Tensor], prompt: str, text: str | None, *, stops: bool = True
    ) -> TextSample:
        first, *rest = (self.encoder.encode(self.encoder.shield(piece)) for piece in prompt.split(IMAGE_TOKEN))
        ids = [self.start_token, *first]
        for tiles, piece in zip(media["num_local_patches"].tolist() if media else [], rest, strict=True):
            ids += [self._image_token] * self._image_tokens(tiles) + piece
        prompt_length, limit = len(ids), self.config.seq_length
        if text is not None:
            ids += self.encoder.encode(self.encoder.shield(text)) + [self.stop_token] * stops

        length = min(len(ids), limit) if self.training and index != STAND_IN else len(ids)
        if length < len(ids) and stops and not self.config.cut_long_samples:
            raise TooLong(len(ids), limit)
        if length <= prompt_length < len(ids):
            raise BadRow(f"its image and prompt take {prompt_length} tokens, which leaves none of --seq-length {limit}")
        return TextSample(
            index=index,
            tokens=length,
            cut_tokens=len(ids) - length,
            count=length - prompt_length,
            notes=(f"was cut to --seq-length {limit}",) * (length < len(ids)),
            input_ids=torch.tensor(ids[:length]),
            supervised=torch.arange(length) >= prompt_length,
            positions=torch.arange(length)[None],
            prompt_length=prompt_length,
            media=media,
        )

    def stand_in(self, branches: frozenset[str]) -> TextSample:
        """The vision encoder runs once for global views and once more for tiles."""
        if not branches:
            return self._sample(STAND_IN, {}, "", None)
        side, tile = self._preprocessor.size["height"], self._preprocessor.tile_size
        is_tiled = "pixel_values_local" in branches
        media = {
            "pixel_values": torch.zeros(1, 3, side, side),
            "num_local_patches": torch.tensor([int(is_tiled)]),
        }
        if is_tiled:
            media["pixel_values_local"] = torch.zeros(1, 3, tile, tile)
        return self._sample(STAND_IN, media, IMAGE_TOKEN, None)

    def decode(self, tokens: list[int]) -> str:
        return self.encoder.decode(tokens)

    def encode(self, text: str) -> list[int]:
        return self.encoder.encode_any(text)

    def request(self, index: int) -> dict[str, Any]:
        """The export's template puts the images before a text that has no markers."""
        page = self.records[index]
        bare = page.prompt.removeprefix(f"{IMAGE_TOKEN}\n" * len(page.images))
        text = page.prompt if IMAGE_TOKEN in bare else bare
        content = [*({"type": "image"} for _ in page.images), {"type": "text", "text": text}]
        return chat_request([{"role": "user", "content": content}], page.load_images(self.config.dpi, self.white_level))

    def answer_in(self, reply: str) -> str:
        return reply

    def show(self, sample: TextSample) -> str:
        return self.encoder.show_supervised(sample, IMAGE_TOKEN)

    def identify(self, index: int) -> tuple[str, str]:
        page = self.records[index]
        return self.records.id(index), digest([*map(media_digest, page.images)] or page.prompt, page.cut)


def _tokens_of_images(page: Page, preprocessor: Any, dpi: float) -> int:
    """From their headers."""
    views = [preprocessor.get_number_of_image_patches(height, width) for width, height in page.sizes(dpi)]
    return sum(image_tokens(preprocessor.size["height"], count - 1, preprocessor.tile_size) for count in views)


def _require_fit(page: Page, preprocessor: Any, encoder: TextEncoder, config: Config) -> None:
    def count(text: str) -> int:
        return len(encoder.encode(encoder.shield(text)))

    def tokens() -> int:
        """Of a rejected text that was cut already, a part will do."""
        texts = [page.text or "", *([page.rejected.text] if page.rejected and not page.rejected.is_cut else [])]
        prompt = sum(map(count, page.prompt.split(IMAGE_TOKEN))) + _tokens_of_images(page, preprocessor, config.dpi)
        return 1 + prompt + max(map(count, texts)) + 1

    largest = image_tokens(preprocessor.size["height"], preprocessor.max_patches, preprocessor.tile_size)
    require_fit(2 + page.text_bytes() + len(page.images) * largest, tokens, config)


def open_splits(config: Config, processor: Any, pinned: PinnedRows | None = None) -> tuple[Pages, Pages | None, Config]:
    """The training data, the evaluation data if there is any, and the config with what they have decided."""
    preprocessor, reader = processor.image_processor, FORMAT.reader(config, training=True)
    check = partial(_require_fit, preprocessor=preprocessor, encoder=make_encoder(processor), config=config)
    basis = digest(preprocessor.to_dict(), len(processor.tokenizer))
    reader = replace(reader, check=check, purpose=f"{reader.purpose} {basis}")
    records, others, config = FORMAT.open_training(config, reader, pinned)
    dataset, held_out = Pages(records, processor, config, training=True), None
    if others is not None:
        others, as_trained = with_training_defaults(others, records, dataset.config, FORMAT.reader)
        held_out = Pages(others, processor, as_trained, training=False)
    return dataset, held_out, with_room_for_answers(dataset.config, dataset, held_out)
