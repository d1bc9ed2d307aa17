"""Images as samples: preprocessing and augmentation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

from tunebook import BadRow, digest, seeded
from tunebook.data import (
    SUPERVISED_MARKS,
    FeatureCache,
    Media,
    PinnedRows,
    Sample,
    Selection,
    load_image,
    media_digest,
    with_white_level,
)
from tunebook.sources import Source

from .config import Config
from .inputs.labels import normalised, spelling_of
from .inputs.reader import LabelledImage
from .inputs.splits import Labelled, choose_held_out, choose_images
from .model.backbone import describe, load_processor
from .model.positions import patch_size, require_whole_patches
from .model.view import is_timm, normalise, process, reframed, require_one_shape

NO_LABEL = -100
NEARLY_BLACK = 24  # of 255
LONGEST_ASPECT_RATIO = 1000  # scaling the short side up would take gigabytes beyond this


@dataclass(kw_only=True)
class ImageSample(Sample):
    inputs: torch.Tensor  # pixels [3, H, W], or cached features [F]
    label: int | list[int]  # with --multi-label, a 0 or 1 for each class


class Preprocessor:
    """The backbone's own resizing and normalisation. Augmentation replaces only the resizing."""

    def __init__(self, config: Config, source: Source) -> None:
        described = describe(source.folder)
        if config.image_size:
            require_whole_patches(described, config.image_size)
        self.processor = reframed(
            load_processor(source.processor_folder(config)), config.image_size, config.whole_image
        )
        require_one_shape(self.processor, config.image_size)
        self._config, self.white_level = config, config.white_level
        self.blank = self(Image.new("RGB", (64, 64)))
        self.tokens = self.blank[0].numel() // (patch_size(described) or 16) ** 2 + 1
        crop = v2.RandomResizedCrop(self.blank.shape[1:], config.crop_area, interpolation=InterpolationMode.BICUBIC)
        self._crop = crop if config.crop_area[0] < 1 else None
        self._mirror = v2.RandomHorizontalFlip(0.5 * config.mirror)

    def find_white_level(self, records: Selection[LabelledImage]) -> None:
        """The first images that show one decide it, and later ones must agree."""
        self.white_level = with_white_level(replace(self._config, white_level=self.white_level), records).white_level

    def save_pretrained(self, folder: Path) -> None:
        if not is_timm(self.processor):  # which is described in the model's config
            self.processor.save_pretrained(folder)

    def open(self, media: Media | Image.Image) -> Image.Image:
        return load_image(media, white_level=self.white_level)

    def __call__(self, image: Image.Image, *, augment: bool = False) -> torch.Tensor:
        if max(image.size) > LONGEST_ASPECT_RATIO * min(image.size):
            raise BadRow(f"its image is {image.width} x {image.height}; the limit is {LONGEST_ASPECT_RATIO} to 1")
        if augment and self._crop:
            return normalise(self.processor, self._mirror(self._crop(image)))
        return process(self.processor, self._mirror(image) if augment else image)


@dataclass
class Images:
    records: Selection[LabelledImage]
    classes: list[str]
    preprocess: Preprocessor
    augment_seed: int | None = None  # None for no augmentation
    cache: FeatureCache | None = None  # once set, samples hold features instead of pixels
    label_sets: list[tuple[str, ...]] | None = None  # of each record, with --multi-label
    spelling: Callable[[str], str] = normalised  # the same for the labels of one class

    def __post_init__(self) -> None:
        self._numbers = {spell(name): n for spell in (self.spelling, str) for n, name in enumerate(self.classes)}
        self.fingerprint = digest(self.records.whole_fingerprint, self.records.positions.tolist())
        self.problems, self.sources = self.records.problems, self.records.sources
        self.preprocess.find_white_level(self.records)
        self.white_level = self.preprocess.white_level

    def __len__(self) -> int:
        return len(self.records)

    def cost(self, index: int) -> int:
        return self.preprocess.tokens

    def record(self, index: int) -> LabelledImage:
        return self.records[index]

    def load(self, index: int, epoch: int) -> ImageSample:
        with self.records.naming_row(index), seeded(self.augment_seed, epoch, index):
            record, is_dark = self.record(index), False
            if entry := self.cache and self.cache.get(media_digest(record.media)):
                inputs = entry["features"]
            else:
                image = self.preprocess.open(record.media)
                is_dark = np.max(image.getextrema()) <= NEARLY_BLACK
                inputs = self.preprocess(image, augment=self.augment_seed is not None)
        numbers, notes = self.numbers(index), ("is nearly black",) if is_dark else ()
        label = numbers[0] if self.label_sets is None else [int(n in numbers) for n in range(len(self.classes))]
        return ImageSample(index=index, tokens=self.preprocess.tokens, notes=notes, inputs=inputs, label=label)

    def numbers(self, index: int) -> list[int]:
        """Of its classes."""
        names = [self.record(index).label or ""] if self.label_sets is None else self.label_sets[index]
        return sorted({self._numbers.get(name, self._numbers.get(self.spelling(name), NO_LABEL)) for name in names})

    def reference(self, sample: ImageSample) -> Any:
        """Its class or its list of classes, or what the data has if that is none of the model's."""
        numbers, image = self.numbers(sample.index), self.record(sample.index)
        if image.labels is not None and (self.label_sets is None or NO_LABEL in numbers):
            return [*image.labels]
        if NO_LABEL in numbers:
            return image.label
        return self.classes[numbers[0]] if self.label_sets is None else [self.classes[number] for number in numbers]

    def id(self, index: int) -> str:
        return self.records.id(index, self.record(index).name)

    def show(self, sample: ImageSample) -> str:
        return as_line(self.reference(sample)).join(SUPERVISED_MARKS)

    def identify(self, index: int) -> tuple[str, str]:
        return self.id(index), media_digest(self.record(index).media)


def as_line(labels: str | list[str] | None) -> str:
    return "; ".join(labels) if isinstance(labels, list) else labels or ""


def _images(
    labelled: Labelled, classes: list[str], preprocess: Preprocessor, config: Config, augment_seed: int | None = None
) -> Images:
    label_sets = labelled.labels if config.multi_label else None
    return Images(labelled.records, classes, preprocess, augment_seed, None, label_sets, spelling_of(config))


def open_splits(
    config: Config, preprocess: Preprocessor, known: list[str] | None = None, pinned: PinnedRows | None = None
) -> tuple[Images, Images | None]:
    """The classes that a loaded run has `known` keep their places."""
    training, held_out, classes = choose_images(config, pinned, known or ())
    dataset = _images(training, classes, preprocess, config, config.seed if config.augments else None)
    return dataset, None if held_out is None else _images(held_out, classes, preprocess, config)


def open_held_out(config: Config, preprocess: Preprocessor, classes: list[str] | None = None) -> Images:
    return _images(*choose_held_out(config, classes), preprocess, config)
