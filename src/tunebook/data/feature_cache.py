"""The outputs of a frozen vision encoder or backbone, kept on disk."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Generic

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from tunebook.cache import GIB, Lease, cache_folder, make_room, note_written
from tunebook.console import track
from tunebook.core.errors import log
from tunebook.core.files import digest
from tunebook.data.batches import AllSkipped, evaluation_batches, training_limits
from tunebook.data.samples import MicroBatch, S
from tunebook.hardware import ranks
from tunebook.settings.common import BatchSettings

VERSION = 2
KIND = "features"

Entry = dict[str, torch.Tensor]


class FeatureCache:
    """One file per input, named by a digest of its content, in a folder for each `key`.

    `key` must cover all else that the features depend on. All folders together stay within `limit_gib`, and
    within the limit of the whole cache.
    """

    def __init__(self, key: Sequence[object], limit_gib: float) -> None:
        self._lease = Lease()
        self.folder = self._lease.hold(cache_folder() / KIND / digest(VERSION, version("transformers"), *key))
        self._limit_gib = limit_gib

    def _path(self, content: str) -> Path:
        return self.folder / content[:2] / f"{content}.safetensors"

    def get(self, content: str) -> Entry | None:
        """A miss is always possible: the limit may be reached, or another node's disk may hold the entry."""
        try:
            return dict(load(self._path(content).read_bytes()))
        except (OSError, SafetensorError):
            return None

    def space(self) -> "Space":
        """For `put`. Every rank must call this."""
        return Space(self.folder, int(self._limit_gib * GIB))

    def fill(
        self,
        rows: int,
        contents_of: Callable[[int], Sequence[str]],
        load_input: Callable[[int, int], S],
        compute: Callable[[MicroBatch[S]], Iterable[Entry]],
        config: BatchSettings,
    ) -> None:
        """Computes what is absent. `load_input` takes a row and a position in its contents. Every rank must call."""
        mine = range(ranks.rank(), rows, ranks.world_size())
        found = {
            content: (row, position)
            for row in track(mine, "looking for cached features", len(mine))
            for position, content in enumerate(contents_of(row))
            if not self._path(content).is_file()
        }
        absent = sorted({key: place for part in ranks.gather(found) for key, place in part.items()}.items())
        if not absent:
            log.info("the features are already in %s", self.folder)
            return
        log.info("caching the features of %d file(s) in %s", len(absent), self.folder)
        space = self.space()
        inputs = _Absent([place for _, place in absent], load_input)
        # As many at a time as in training, so that filling needs no more memory.
        limits = training_limits(config)
        limits = replace(limits, samples=min(limits.samples, config.global_batch_size // ranks.world_size() or 1))
        with suppress(AllSkipped):
            for micro_batch in evaluation_batches(inputs, config, "caching features", limits, alone=True):
                pairs = zip(micro_batch.samples, compute(micro_batch), strict=False)
                if not all(ranks.gather(all(self.put(absent[s.index][0], entry, space) for s, entry in pairs))):
                    break
        ranks.barrier()
        note_written(self.folder)

    def put(self, content: str, entry: Entry, space: "Space") -> bool:
        """Returns whether it was written. A run does without the cache rather than stop for it."""
        if space.is_full:
            return False
        data = save({name: value.detach().cpu().contiguous() for name, value in entry.items()})
        path = self._path(content)
        partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
        try:
            if not space.claim(len(data) * ranks.world_size()):  # Each rank keeps to its share.
                return space.give_up("the features exceed --cache-gib or TUNEBOOK_CACHE_GIB")
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            partial.replace(path)
        except OSError as error:
            with suppress(OSError):
                partial.unlink()
            return space.give_up(f"the features cannot be written to {self.folder} ({error.strerror})")
        return True


@dataclass
class _Absent(Generic[S]):
    places: list[tuple[int, int]]
    load_input: Callable[[int, int], S]
    fingerprint: str = ""

    def __len__(self) -> int:
        return len(self.places)

    def cost(self, index: int) -> int:
        return 1

    def load(self, index: int, epoch: int) -> S:
        return replace(self.load_input(*self.places[index]), index=index)


class Space:
    """Counts what is added to a folder, so that the cache is asked only when its room has run out."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._limit_bytes, self._added_bytes, self.is_full = limit_bytes, 0, False
        note_written(folder)
        self._room = make_room(0, kind=KIND, kind_limit=limit_bytes)
        ranks.barrier()  # before any rank changes what the others are measuring

    def claim(self, needed_bytes: int) -> bool:
        """False if removing all that no job holds is not enough."""
        total = self._added_bytes + needed_bytes
        if total > self._room:  # The ledger has the folder's size from before.
            self._room = make_room(total, kind=KIND, kind_limit=self._limit_bytes)
        if total <= self._room:
            self._added_bytes = total
        return total <= self._room

    def give_up(self, reason: str) -> bool:
        log.warning("%s, so the rest are computed at each use", reason)
        self.is_full = True
        return False
