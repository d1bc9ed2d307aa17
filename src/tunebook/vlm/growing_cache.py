"""Keeps the features that the steps compute, for when the same pixels come again.

The pixels themselves are the key. So whatever a recipe does to an image, it never gets the features of another.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from tunebook.data.feature_cache import FeatureCache
from tunebook.hardware import ranks
from tunebook.hardware.memory import start_copy_to_host, wait_for
from tunebook.vlm.inputs.samples import FEATURES, TextSample, vision_branches


def _media_key(media: Mapping[str, torch.Tensor]) -> str:
    total = hashlib.sha256()
    for name, value in sorted(media.items()):
        total.update(f"{name} {value.dtype} {value.shape}".encode())
        total.update(value.contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


class GrowingVisionCache:
    def __init__(self, files: FeatureCache, device: torch.device) -> None:
        """Every rank must call this."""
        self._files, self._space, self._device = files, files.space(), device
        self._unwritten: dict[str, torch.Tensor] = {}

    def look_up(self, samples: Sequence[TextSample]) -> None:
        for sample in (each for each in samples if vision_branches(each.media)):
            sample.media_key = sample.media_key or _media_key(sample.media)
            if entry := self._files.get(sample.media_key):
                sample.media, sample.branches = entry, sample.branches - vision_branches(sample.media)

    def catch_up(self, samples: Sequence[TextSample]) -> None:
        self.write()
        ranks.barrier()  # An image may have been another rank's.
        self.look_up(samples)
        first_with: dict[str, TextSample] = {}
        for sample in (each for each in samples if vision_branches(each.media)):
            sample.media = first_with.setdefault(sample.media_key, sample).media  # Shared media are encoded once.
            sample.keep_features = partial(self._keep, sample.media_key)

    def _keep(self, key: str, features: torch.Tensor) -> None:
        """They are written between the steps, so that no pass waits for the device."""
        if not self._space.is_full:
            self._unwritten[key] = start_copy_to_host(features)

    def write(self) -> None:
        if self._unwritten:
            wait_for(self._device)
        while self._unwritten:
            key, features = self._unwritten.popitem()
            self._files.put(key, {FEATURES: features}, self._space)
