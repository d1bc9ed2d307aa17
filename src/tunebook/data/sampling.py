"""Which samples make step n, and how they fall on ranks and micro-batches."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class Order:
    """Step n takes a fixed slice of its epoch's permutation. An epoch's last step is short if samples run out."""

    samples: int
    batch_size: int
    seed: int | None  # None keeps the file's order

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    def epoch(self, step: int) -> int:
        """Epochs count from 0, steps from 1."""
        return (step - 1) // self.steps_per_epoch

    def indices(self, step: int) -> list[int]:
        start = (step - 1) % self.steps_per_epoch * self.batch_size
        positions = range(start, min(start + self.batch_size, self.samples))
        if self.seed is None:
            return list(positions)
        return list(_permutation(self.samples, self.seed, self.epoch(step))[positions].tolist())


class MixedOrder(Order):
    """An epoch has each source's samples `weight` times. A fraction takes other samples in each epoch."""

    _draws: list[tuple[np.ndarray, int]]

    def __init__(self, sources: np.ndarray, weights: Sequence[float], batch_size: int, seed: int | None) -> None:
        self._draws, self._epoch = [], (-1, np.zeros(0))
        for number, weight in enumerate(weights):
            members = np.flatnonzero(sources == number)
            if seed is not None:
                members = members[np.random.RandomState([seed % 2**32, number, 1, 1]).permutation(len(members))]
            self._draws.append((members, max(1, round(weight * len(members))) if weight and len(members) else 0))
        super().__init__(int(sum(self.counts)), batch_size, seed)

    @property
    def counts(self) -> list[int]:
        """Of each source in an epoch."""
        return [int(count) for _, count in self._draws]

    def indices(self, step: int) -> list[int]:
        if self._epoch[0] != (epoch := self.epoch(step)):
            drawn = [own[(epoch * count + np.arange(count)) % len(own)] for own, count in self._draws if count]
            self._epoch = epoch, np.concatenate(drawn)
        return list(self._epoch[1][super().indices(step)].tolist())


@lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen, so a run resumes on the same samples after an upgrade of numpy.
    return np.random.RandomState([seed % 2**32, seed >> 32, epoch]).permutation(size)


def assign_to_ranks(
    indices: Sequence[int], world_size: int, micro_batch_size: int, costs: Sequence[int] | None, *, padded: bool = False
) -> list[list[list[int]]]:
    """For each rank, its micro-batches. All ranks get as many, so some may be empty in a short step.

    Without costs, micro-batches are cut in order and go to the ranks in turn. With costs, `padded` ones hold samples
    of like cost, and packed ones have like totals.
    """
    count = world_size * math.ceil(len(indices) / (world_size * micro_batch_size))
    by_cost = sorted(zip(costs or [], indices, strict=False), key=lambda pair: -pair[0])
    if costs is None or padded:
        ordered = list(indices) if costs is None else [index for _, index in by_cost]
        size = math.ceil(len(ordered) / count)
        micro_batches = [ordered[start : start + size] for start in range(0, count * size, size)]
    else:
        micro_batches = _equal_totals(by_cost, count, micro_batch_size)
    return [micro_batches[rank::world_size] for rank in range(world_size)]


def _equal_totals(by_cost: list[tuple[int, int]], count: int, capacity: int) -> list[list[int]]:
    """The dearest sample left goes to the lightest micro-batch with room."""
    members: list[list[int]] = [[] for _ in range(count)]
    totals = [0] * count
    with_room = [(0, 0, number) for number in range(count)]
    for cost, index in by_cost:
        *_, number = heapq.heappop(with_room)
        members[number].append(index)
        totals[number] += cost
        if len(members[number]) < capacity:
            heapq.heappush(with_room, (totals[number], len(members[number]), number))
    # Sharded ranks wait for each other at every layer, so neighbours in cost run side by side.
    return [members[number] for number in sorted(range(count), key=lambda number: -totals[number])]


@dataclass(frozen=True)
class Limits:
    """Of one micro-batch."""

    samples: int
    tokens: int | None = None


def pack(lengths: Sequence[int], limits: Limits, *, padded: bool, in_order: bool) -> list[list[int]]:
    """Positions in `lengths`, in micro-batches. A sample that is longer than the limit goes alone.

    The longest sample left goes to the first micro-batch with room. `in_order`, the next goes to the last or a new one.
    """

    def fits(members: list[int]) -> bool:
        own = [lengths[member] for member in members]
        tokens = len(own) * max(own) if padded else sum(own)
        return len(own) <= limits.samples and tokens <= (limits.tokens or tokens)

    micro_batches: list[list[int]] = []
    for position in sorted(range(len(lengths)), key=lambda position: 0 if in_order else -lengths[position]):
        for members in micro_batches[-1:] if in_order else micro_batches:
            if fits([*members, position]):
                members.append(position)
                break
        else:
            micro_batches.append([position])
    return micro_batches
