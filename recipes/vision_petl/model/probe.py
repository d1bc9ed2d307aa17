"""A linear probe runs its frozen backbone once per image, and keeps the features on disk."""

from collections.abc import Sequence

import torch
from torch import nn

from tunebook.data import FeatureCache, MicroBatch, media_digest
from tunebook.hardware import to_device
from tunebook.model import has_dropout
from tunebook.sources import Source
from tunebook.training import evaluating

from ..config import Config
from ..data import NO_LABEL, Images, ImageSample
from .backbone import Backbone
from .loading import Loaded


def cache_features(loaded: Loaded, source: Source, datasets: Sequence[Images | None], config: Config) -> None:
    """Fills the cache before step 1, for each dataset without augmentation. Every rank must call this."""
    model = loaded.model
    trainable = [name for name, weight in model.named_parameters() if weight.requires_grad]
    only_head = all(name.startswith(Backbone(model).head_prefixes) for name in [*trainable, *loaded.changed])
    if not (only_head and config.cache_gib) or has_dropout(model.modules()):
        return

    def compute(micro_batch: MicroBatch[ImageSample]) -> list[dict[str, torch.Tensor]]:
        images = [to_device(sample.inputs, model.device) for sample in micro_batch.samples]
        return [{"features": row} for row in backbone_features(loaded, images)]

    def fill(dataset: Images) -> FeatureCache:
        view = dataset.preprocess.processor.to_dict(), config.image_size, config.whole_image, dataset.white_level
        backbone = source.without_adapters().cache_key(config)  # A loaded probe has changed only the head.
        cache = FeatureCache((backbone, view, loaded.dtype, model.device.type), config.cache_gib)
        cache.fill(
            len(dataset),
            lambda index: [media_digest(dataset.record(index).media)],
            lambda index, _: dataset.load(index, 0),
            compute,
            config,
        )
        return cache

    for dataset in datasets:
        if dataset is not None and dataset.augment_seed is None:
            with evaluating(model, loaded.dtype):
                dataset.cache = fill(dataset) if ends_in_head(loaded, dataset.preprocess.blank) else None


def ends_in_head(loaded: Loaded, blank: torch.Tensor) -> bool:
    """Whether the logits are one linear layer of one vector."""
    head, *others = Backbone(loaded.model).heads
    return (
        not others
        and isinstance(head, nn.Linear)
        and backbone_features(loaded, [blank.to(loaded.model.device)])[0].ndim == 1
    )


@torch.no_grad()
def backbone_features(loaded: Loaded, images: list[torch.Tensor]) -> list[torch.Tensor]:
    """What the head reads, for each image on the device."""
    seen: list[torch.Tensor] = []
    if images:
        head = Backbone(loaded.model).heads[0]
        with head.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].float())):
            loaded.model(torch.stack(images))
    return seen


def collate(loaded: Loaded, dataset: Images, micro_batch: MicroBatch[ImageSample]) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and labels on the device. A rank without samples gets one blank image that has no label."""
    device = loaded.model.device
    on_host = [sample.inputs for sample in micro_batch.samples] or [dataset.preprocess.blank]
    inputs = [to_device(item, device) for item in on_host]
    no_label = NO_LABEL if dataset.label_sets is None else [NO_LABEL] * len(dataset.classes)
    labels = [sample.label for sample in micro_batch.samples] or [no_label]
    if dataset.cache:
        computed = iter(backbone_features(loaded, [item for item in inputs if item.ndim > 1]))
        inputs = [next(computed) if item.ndim > 1 else item for item in inputs]
    return torch.stack(inputs), to_device(torch.tensor(labels), device)
