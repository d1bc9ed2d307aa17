"""Each sample's cost, worked out once: the ranks share the work, and the cache keeps what needed the images."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunebook.cache import cache_folder, keep, note_written
from tunebook.console import track
from tunebook.core.errors import BadRow
from tunebook.core.files import digest
from tunebook.data.dataset import Dataset, WithPreprocessing, records_of
from tunebook.hardware import ranks

VERSION = 1
UNKNOWN = 0


def sample_costs(dataset: Dataset[Any], wanted: Sequence[int]) -> np.ndarray:
    """A table by index that covers at least `wanted`. Every rank must call this, and gets the same table."""
    path, costs = _path(dataset), np.full(len(dataset), UNKNOWN, dtype=np.int32)
    if path and ranks.is_main():  # Nodes may have different caches.
        with suppress(OSError, ValueError):
            costs[:] = np.fromfile(keep(path), dtype=np.int32).reshape(costs.shape)
    ranks.sum_over_ranks(torch.from_numpy(costs))

    missing = np.intersect1d(wanted, np.flatnonzero(costs == UNKNOWN))
    mine, found = missing[ranks.rank() :: ranks.world_size()].tolist(), np.zeros_like(costs)
    for index in track(mine, "measuring samples", len(mine)):
        found[index] = 1
        with suppress(BadRow):  # The rank that loads it reports it.
            found[index] = max(1, dataset.cost(index))
    costs += ranks.sum_over_ranks(torch.from_numpy(found)).numpy()

    if path and len(missing) and ranks.is_main():
        with suppress(OSError):  # Without a cache, the next run measures again.
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
            costs.tofile(partial)
            partial.replace(path)
            note_written(path)
    return costs


def _path(dataset: Dataset[Any]) -> Path | None:
    """Only for a dataset that says how it turns files into pixels."""
    if not (isinstance(dataset, WithPreprocessing) and dataset.fingerprint):
        return None
    media = (records := records_of(dataset)) and records.media_state
    key = digest(VERSION, type(dataset).__name__, dataset.fingerprint, media, dataset.preprocessing)
    return cache_folder() / "costs" / key
