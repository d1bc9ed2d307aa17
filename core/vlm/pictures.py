"""Puts a vision tower's output in the place of the image tokens, whether it is computed now or was cached.

transformers does the same, but waits for the device to count those tokens, and cannot mix the two sources.
"""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import PreTrainedModel

from tunebook.core.errors import InputError
from tunebook.core.hardware.device import to_device
from tunebook.core.model.parallel import compute_device
from tunebook.core.vlm.samples import FEATURES, TextSample, join_media

# Takes the model below the head, and joined media. Returns a row for each image token.
Tower = Callable[[Any, dict[str, torch.Tensor]], torch.Tensor]


def stock_tower(base: Any, media: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([*base.get_image_features(**media, return_dict=True).pooler_output])


class Pictures:
    """The media of some samples. No dataclass or dict, since FSDP would move the integers in those to the device."""

    def __init__(self, samples: Sequence[TextSample], device: torch.device, dtype: torch.dtype) -> None:
        self._samples = [sample for sample in samples if sample.media]
        self._device, self._dtype = device, dtype

    def features(self, base: Any, tower: Tower) -> list[torch.Tensor]:
        """[image tokens, H] for each sample that has media. The tower runs once, or not at all."""
        computed = iter(self._compute(base, tower, [s for s in self._samples if FEATURES not in s.media]))
        return [
            to_device(sample.media[FEATURES], self._device) if FEATURES in sample.media else next(computed)
            for sample in self._samples
        ]

    def _compute(self, base: Any, tower: Tower, samples: list[TextSample]) -> Sequence[torch.Tensor]:
        if not samples:
            return []
        features = tower(base, join_media([self._on_device(sample.media) for sample in samples]))
        counts = [int((sample.input_ids == base.config.image_token_id).sum()) for sample in samples]
        if sum(counts) != len(features):
            raise InputError(
                f"the processor does not fit the model: it wrote {sum(counts)} image tokens for {len(features)}"
            )
        return features.split(counts)

    def _on_device(self, media: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Integers stay on the host, where the tower can read its shapes without waiting."""
        return {
            name: to_device(value, self._device).to(self._dtype) if value.is_floating_point() else value
            for name, value in media.items()
        }


def token_inputs(
    model: PreTrainedModel, samples: Sequence[TextSample], input_ids: torch.Tensor, dtype: torch.dtype
) -> dict[str, Any]:
    """Arguments for a model on which `enable_pictures` was called. `input_ids` [B, T] holds the samples in order."""
    device = compute_device(model)
    inputs: dict[str, Any] = {"input_ids": to_device(input_ids, device)}
    if any(sample.media for sample in samples):
        places = (input_ids.flatten() == model.config.image_token_id).nonzero().flatten()
        inputs |= {"pictures": Pictures(samples, device, dtype), "picture_places": to_device(places, device)}
    return inputs


def enable_pictures(model: PreTrainedModel, tower: Tower = stock_tower) -> None:
    """Call this after sharding. It also adds `model.picture_features(pictures)`, which skips the decoder."""

    def embed(base: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if "pictures" not in kwargs:
            return args, kwargs
        words = base.get_input_embeddings()(kwargs["input_ids"])
        features = torch.cat(kwargs.pop("pictures").features(base, tower)).to(words.dtype)
        rows = words.flatten(0, 1).index_copy(0, kwargs.pop("picture_places"), features)
        return args, kwargs | {"input_ids": None, "inputs_embeds": rows.view_as(words)}

    def picture_features(model: nn.Module, pictures: Pictures) -> list[torch.Tensor]:
        return pictures.features(model.base_model, tower)

    model.base_model.register_forward_pre_hook(embed, with_kwargs=True)
    model.picture_features = MethodType(picture_features, model)
    register_fsdp_forward_method(model, "picture_features")
