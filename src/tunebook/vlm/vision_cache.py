"""--cache-vision: a frozen vision encoder sees each image once, before step 1."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from transformers import PreTrainedModel

from tunebook.core.errors import InputError, first_few
from tunebook.core.files import digest
from tunebook.data.feature_cache import Entry, FeatureCache
from tunebook.data.images import Media, media_digest
from tunebook.data.samples import MicroBatch
from tunebook.hardware import ranks
from tunebook.model.parallel import compute_device
from tunebook.model.parameters import trainable_parameters
from tunebook.model.wrappers import language_backbone
from tunebook.settings.language import LanguageConfig
from tunebook.sources.models import Source
from tunebook.training.evaluation_pass import evaluating
from tunebook.vlm.inputs.images import encode_images
from tunebook.vlm.inputs.samples import FEATURES, TextSample, with_stand_in
from tunebook.weights.overlays import stored_tensors

TOKENS = "input_ids"


class Illustrated(Protocol):
    """A dataset that reads its images through `cached_pictures`."""

    cache: FeatureCache | None
    preprocessing: object  # the settings that turn a file into pixels

    def __len__(self) -> int: ...

    def pictures(self, index: int) -> Sequence[tuple[str, Media]]:
        """The kind and the file of each of a row's images and videos."""

    def picture_sample(self, index: int, position: int) -> TextSample:
        """One of those on its own, as pixels."""

    def stand_in(self, branches: frozenset[str]) -> TextSample: ...


def _contents(dataset: Illustrated, index: int) -> list[str]:
    return [digest(kind, media_digest(media)) for kind, media in dataset.pictures(index)]


def cached_pictures(dataset: Illustrated, index: int) -> list[tuple[list[int], Entry]] | None:
    """The tokens and the media of each `picture_sample`, with features for pixels. None unless all are cached."""
    if not dataset.cache:
        return None
    entries = [dataset.cache.get(content) for content in _contents(dataset, index)]
    return [(entry.pop(TOKENS).tolist(), entry) for entry in entries if entry] if all(entries) else None


def cache_vision(
    model: PreTrainedModel,
    dtype: torch.dtype,
    source: Source,
    datasets: Sequence[Illustrated | None],
    config: LanguageConfig,
    *,
    changed: Collection[str] | None = None,
) -> None:
    """Does nothing without --cache-vision. Every rank must call this.

    With `Loaded.changed`, an adapter that leaves the vision encoder alone shares the features of its base.
    """
    if not config.cache_vision:
        return
    modules = language_backbone(model), model.get_output_embeddings()
    text_side = {tensor for module in modules for tensor in (*module.parameters(), *module.buffers())}
    if moving := [name for name, weight in trainable_parameters(model).items() if weight not in text_side]:
        raise InputError(
            f"--cache-vision needs a frozen vision encoder and projector, but these train: {first_few(moving, 2)}"
        )
    device = compute_device(model)

    def compute(dataset: Illustrated, micro_batch: MicroBatch[TextSample]) -> list[Entry]:
        all_features = encode_images(model, with_stand_in(micro_batch, dataset.stand_in), dtype)
        return [
            {name: value for name, value in sample.media.items() if not value.is_floating_point()}
            | {FEATURES: features, TOKENS: sample.input_ids}
            for sample, features in zip(micro_batch.samples, all_features, strict=False)
        ]

    if changed is not None and {*changed} <= {n for n, tensor in stored_tensors(model).items() if tensor in text_side}:
        config, source = (
            replace(config, processor_path=str(source.processor_folder(config))),
            replace(source, overlays=()),
        )
    weights = ranks.on_main(lambda: source.cache_key(config))
    for dataset in filter(None, datasets):
        cache = FeatureCache((weights, dataset.preprocessing, dtype, device.type), config.cache_gib)
        with evaluating(model, dtype):
            contents_of = partial(_contents, dataset)
            cache.fill(len(dataset), contents_of, dataset.picture_sample, partial(compute, dataset), config)
        dataset.cache = cache
