"""A linear probe runs its frozen backbone once per picture, and keeps the features on disk."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from tunebook.core.console import log
from tunebook.core.data.batches import MicroBatch, evaluation_batches
from tunebook.core.data.check import media_digest
from tunebook.core.hardware import ranks
from tunebook.core.model.parameters import trainable_parameters
from tunebook.core.training.evaluation import evaluating
from tunebook.core.weights.source import Source

from .backbone import HEAD
from .config import Config
from .data import NO_LABEL, Pictures, PictureSample
from .feature_cache import FeatureCache
from .model import Loaded

ENTRY_OVERHEAD_BYTES = 128
DROPOUT_SETTINGS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate")


def cache_features(loaded: Loaded, source: Source, datasets: Sequence[Pictures | None], config: Config) -> None:
    """Fills the cache before step 1, for each dataset without augmentation. Every rank must call this."""
    model = loaded.model
    only_head = all(name.startswith(HEAD) for name in [*trainable_parameters(model), *loaded.changed])
    if not (only_head and config.cache_gib) or any(getattr(model.config, name, 0) for name in DROPOUT_SETTINGS):
        return
    for dataset in datasets:
        if dataset is None or dataset.augment_seed is not None:
            continue
        key = (source.fingerprint(), dataset.preprocess.processor.to_dict(), loaded.dtype, model.device.type)
        cache = FeatureCache(key)
        absent = [index for index in range(len(dataset)) if media_digest(dataset.picture(index).media) not in cache]
        # What any rank lacks. Ranks that do not share the cache's disk fall back on the backbone for the rest.
        absent = sorted(set().union(*ranks.gather(absent)))
        needed = len(absent) * (4 * model.classifier.in_features + ENTRY_OVERHEAD_BYTES)
        if not all(ranks.gather(not ranks.leads_node() or cache.make_room(needed, int(config.cache_gib * 2**30)))):
            log.warning("the features of %s exceed --cache-gib, so they are not cached", dataset.records.path)
            continue
        if absent:
            todo = replace(dataset, members=[dataset.members[index] for index in absent])
            with evaluating(model, loaded.dtype):
                for micro_batch in evaluation_batches(todo, config, "caching features"):
                    features = backbone_features(loaded, [sample.inputs for sample in micro_batch.samples])
                    for sample, row in zip(micro_batch.samples, features, strict=True):
                        cache.put(media_digest(todo.picture(sample.index).media), row)
        ranks.barrier()
        dataset.cache = cache


@torch.no_grad()
def backbone_features(loaded: Loaded, pictures: list[torch.Tensor]) -> list[torch.Tensor]:
    """What the head reads, for each picture."""
    seen: list[torch.Tensor] = []
    if pictures:
        with loaded.model.classifier.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].float().cpu())):
            loaded.model(torch.stack(pictures).to(loaded.model.device))
    return seen


def collate(
    loaded: Loaded, dataset: Pictures, micro_batch: MicroBatch[PictureSample]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and labels on the device. A rank without samples gets one blank picture that has no label."""
    inputs = [sample.inputs for sample in micro_batch.samples] or [dataset.preprocess.blank]
    labels = [sample.label for sample in micro_batch.samples] or [NO_LABEL]
    if dataset.cache:
        computed = iter(backbone_features(loaded, [item for item in inputs if item.ndim > 1]))
        inputs = [next(computed) if item.ndim > 1 else item for item in inputs]
    device = loaded.model.device
    return torch.stack(inputs).to(device, non_blocking=True), torch.tensor(labels).to(device, non_blocking=True)
