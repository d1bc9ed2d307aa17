"""A frozen vision encoder sees each image once: when a step first needs it, or with --cache-vision before step 1."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from tunebook.core.errors import BadRow, InputError, first_few, log
from tunebook.core.files import digest
from tunebook.data.batches import Batches
from tunebook.data.feature_cache import Entry, FeatureCache
from tunebook.data.media import Media, media_digest
from tunebook.data.samples import MicroBatch
from tunebook.hardware import ranks
from tunebook.model.parallel import compute_device
from tunebook.model.parameters import has_dropout, trainable_parameters
from tunebook.model.runtime import runtime_of
from tunebook.model.wrappers import language_backbone
from tunebook.settings.language import LanguageConfig, PreferenceSettings
from tunebook.sources.models import Source
from tunebook.training.evaluation_pass import evaluating
from tunebook.vlm.growing_cache import GrowingVisionCache
from tunebook.vlm.inputs.images import encode_images
from tunebook.vlm.inputs.samples import FEATURES, TextSample, with_stand_in
from tunebook.weights.overlays import stored_tensors

TOKENS = "input_ids"
ROWS_SEARCHED_FOR_SHARED_IMAGES = 200


class WithPictures(Protocol):
    def __len__(self) -> int: ...

    def pictures(self, index: int) -> Sequence[tuple[str, Media]]:
        """The kind and the file of each of a row's images and videos."""


@runtime_checkable
class Illustrated(WithPictures, Protocol):
    """A dataset that reads its images through `cached_pictures`."""

    cache: FeatureCache | None
    preprocessing: object  # the settings that turn a file into pixels

    def picture_sample(self, index: int, position: int) -> TextSample:
        """One of those on its own, as pixels."""

    def stand_in(self, branches: frozenset[str]) -> TextSample: ...


def _contents(dataset: WithPictures, index: int) -> list[str]:
    return [digest(kind, media_digest(media)) for kind, media in dataset.pictures(index)]


def cached_pictures(dataset: Illustrated, index: int) -> list[tuple[list[int], Entry]] | None:
    """The tokens and the media of each `picture_sample`, with features for pixels. None unless all are cached."""
    if not dataset.cache:
        return None
    entries = [dataset.cache.get(content) for content in _contents(dataset, index)]
    return [(entry.pop(TOKENS).tolist(), entry) for entry in entries if entry] if all(entries) else None


def _text_modules(model: PreTrainedModel) -> set[torch.nn.Module]:
    return {*language_backbone(model).modules(), *model.get_output_embeddings().modules()}


def trained_vision_weights(model: PreTrainedModel) -> list[str]:
    text_side = {weight for module in _text_modules(model) for weight in module.parameters(False)}
    return [name for name, weight in trainable_parameters(model).items() if weight not in text_side]


def cache_vision(
    model: PreTrainedModel,
    dtype: torch.dtype,
    source: Source,
    datasets: Sequence[WithPictures | None],
    config: LanguageConfig,
    *,
    changed: Collection[str] | None = None,
    batches: Batches[Any] | None = None,
) -> None:
    """Each dataset whose images will be seen again gets a cache. Without the run's `batches`, that takes the flag.

    With `Loaded.changed`, an adapter that leaves the vision encoder alone shares the features of its base.
    Every rank must call this.
    """
    text_modules, moving = _text_modules(model), trained_vision_weights(model)
    text_side = {tensor for module in text_modules for tensor in (*module.parameters(False), *module.buffers(False))}
    if moving and config.cache_vision:
        raise InputError(
            f"--cache-vision needs a frozen vision encoder and projector, but these train: {first_few(moving, 2)}"
        )
    chosen = [*filter(None, datasets)]
    # Only such a dataset can do without its files. Any other gets the flag's cache as the steps go.
    to_fill = [dataset for dataset in chosen if config.cache_vision and isinstance(dataset, Illustrated)]
    # With dropout a step's features are its own, and under context parallelism no rank has all of a sample's.
    are_reusable = not (moving or has_dropout({*model.modules()} - text_modules) or config.cp_size > 1)
    if not (to_fill or (are_reusable and config.cache_gib and config.cache_vision is not False)):
        return
    if not config.cache_vision:
        chosen = [each for each in chosen if batches and ranks.on_main(partial(_is_seen_again, each, batches, config))]
    if changed is not None and {*changed} <= {n for n, tensor in stored_tensors(model).items() if tensor in text_side}:
        config = replace(config, processor_path=str(source.processor_folder(config)))
        source = replace(source, overlays=())
    elif changed and batches:  # The export may round the encoder, and the last evaluation is of the export.
        chosen = [dataset for dataset in chosen if _is_trained_on(dataset, batches)]
    if not chosen:
        return

    device, weights = compute_device(model), ranks.on_main(lambda: source.cache_key(config))
    if to_fill:
        for dataset in (each for each in to_fill if each in chosen):
            cache = FeatureCache((weights, dataset.preprocessing, dtype, device.type), config.cache_gib)
            _fill(cache, model, dtype, dataset, config)
            dataset.cache = cache
        return
    files = FeatureCache((weights, dtype, device.type), config.cache_gib)
    log.info("the vision encoder is frozen, so it runs once for each image. Its features go to %s", files.folder)
    growing = GrowingVisionCache(files, device)
    for each in chosen:
        vars(each)["growing_cache"] = growing
    # A product's last bits depend on its other rows, and a resumed run must not depend on what the cache still holds.
    # But a sharded encoder needs as many calls on each rank.
    is_sharded = any(isinstance(weight, DTensor) for weight in model.parameters() if weight not in text_side)
    runtime_of(model.base_model).encodes_samples_singly = device.type == "cpu" and not is_sharded


def _is_trained_on(dataset: object, batches: Batches[Any]) -> bool:
    return dataset is batches.dataset


def _is_seen_again(dataset: WithPictures, batches: Batches[Any], config: LanguageConfig) -> bool:
    if _is_trained_on(dataset, batches):
        has_passes = batches.repeats_samples()
    else:
        has_passes = bool(config.eval_first or config.export_best or 0 < config.eval_interval < batches.total_steps)
    if has_passes or (isinstance(config, PreferenceSettings) and config.objective == "dpo"):  # for its reference
        return True
    contents = []
    for index in range(min(len(dataset), ROWS_SEARCHED_FOR_SHARED_IMAGES)):
        with suppress(BadRow, OSError):  # Loading it says so.
            contents += _contents(dataset, index)
    return len({*contents}) < len(contents)


def _fill(
    cache: FeatureCache, model: PreTrainedModel, dtype: torch.dtype, dataset: Illustrated, config: LanguageConfig
) -> None:
    def compute(micro_batch: MicroBatch[TextSample]) -> list[Entry]:
        all_features = encode_images(model, with_stand_in(micro_batch, dataset.stand_in), dtype)
        return [
            {name: value for name, value in sample.media.items() if not value.is_floating_point()}
            | {FEATURES: features, TOKENS: sample.input_ids}
            for sample, features in zip(micro_batch.samples, all_features, strict=False)
        ]

    with evaluating(model, dtype):
        cache.fill(len(dataset), partial(_contents, dataset), dataset.picture_sample, compute, config)
