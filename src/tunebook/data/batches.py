"""Loads each step's samples ahead of time, and agrees on the step's totals with the other ranks."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Generic

import numpy as np

from tunebook.console import track
from tunebook.core.device import resolve_device
from tunebook.core.errors import BadRow, InputError, RunError, as_run_error, log, on_every_rank
from tunebook.data.bad_rows import stop_for_bad_rows
from tunebook.data.costs import sample_costs
from tunebook.data.dataset import Dataset, growing_cache_of, records_of, sources_of
from tunebook.data.samples import Batch, DataSources, MicroBatch, S, log_shrinking
from tunebook.data.sampling import Limits, MixedOrder, Order, assign_to_ranks, pack
from tunebook.data.workers import load_ahead
from tunebook.hardware import ranks
from tunebook.hardware.stalls import expecting_progress
from tunebook.settings.common import EVAL_BATCH_SIZE, BatchSettings
from tunebook.signals import stop_signal, stopped_by


class AllSkipped(InputError):
    """--on-bad-row skip has left nothing."""


@dataclass
class _Summary:
    """What a rank tells the others about its part of a step."""

    branches: list[frozenset[str]] = field(default_factory=list)
    totals: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    scales: Counter[int] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    failure: RunError | None = None


class Batches(Generic[S]):
    """The batches of a run. `padded` says that a micro-batch is padded to its longest sample instead of packed.

    With `planned_ranks`, one process gets what the first of so many ranks would. Under context parallelism the ranks
    of a group get the same samples, unless the work is to be done `alone`.
    """

    def __init__(
        self,
        dataset: Dataset[S],
        config: BatchSettings,
        *,
        padded: bool = False,
        evaluation: bool = False,
        limits: Limits | None = None,
        planned_ranks: int | None = None,
        alone: bool = False,
    ) -> None:
        self.dataset = dataset
        self.sources, self._records = sources_of(dataset), records_of(dataset)
        self._config, self._padded = config, padded
        world_size = planned_ranks or ranks.world_size()
        self._data_ranks = world_size if alone else config.data_ranks(world_size)
        self._copies = world_size // self._data_ranks
        self._rank = ranks.rank() // self._copies
        self._device = resolve_device(config.device)
        self._notes: Counter[str] = Counter()
        self._scales: Counter[int] = Counter()
        self._skipped: set[str] = set()
        self._costs: np.ndarray | None = None
        self.is_ended = False  # before `total_steps`, by the run
        self._longest_sample = None if evaluation else config.longest_sample
        if evaluation:
            self._limits = limits or Limits(
                config.eval_batch_size or EVAL_BATCH_SIZE, config.token_limit(evaluation=True)
            )
            self.order = Order(len(dataset), self._limits.samples * self._data_ranks, seed=None)
            self.total_steps = self.order.steps_per_epoch
        else:
            self._limits = limits or training_limits(config)
            self.order = _training_order(len(dataset), self.sources, config)
            # Rounded first, so that 0.1 x 30 steps are 3.
            self.total_steps = config.train_iters or math.ceil(
                round((config.epochs or 1) * self.order.steps_per_epoch, 6)
            )
        # Samples are dealt by their estimated cost. Under a limit in tokens a rank gets one lot, and packs it itself.
        self._lot = self.order.batch_size if self._limits.tokens and not evaluation else self._limits.samples

    def mixture(self) -> dict[str, dict[str, float]]:
        """For several sources: each one's samples, and its percentage of an epoch."""
        if not self.sources or len(self.sources.names) < 2:
            return {}
        sizes = np.bincount(self.sources.numbers, minlength=len(self.sources.names)).tolist()
        counts = self.order.counts if isinstance(self.order, MixedOrder) else sizes
        return {
            name: {"samples": size, "share": 100 * count / sum(counts)}
            for name, size, count in zip(self.sources.names, sizes, counts, strict=True)
        }

    def repeats_samples(self) -> bool:
        """Whether the run takes any sample twice."""
        is_oversampled = any(weight > 1 for weight in self._config.data_weights)
        return self.total_steps > self.order.steps_per_epoch or is_oversampled

    def after(self, steps_done: int, *, padded: bool = False) -> Iterator[Batch[S]]:
        """Every rank must iterate in step. `padded` is for a model that has turned out not to take packed samples."""
        steps = range(steps_done + 1, self.total_steps + 1 if not self.is_ended else 0)
        self._padded |= padded
        if steps and self._config.balance and (self._data_ranks > 1 or self._lot < self.order.batch_size):
            is_short = len(steps) < self.order.steps_per_epoch
            wanted = [i for step in steps for i in self.order.indices(step)] if is_short else range(len(self.dataset))
            self._costs = sample_costs(self.dataset, wanted).clip(0, self._longest_sample)
        loader = load_ahead(self, steps, self._config, self._device)
        loaded_any, cache = False, growing_cache_of(self.dataset)
        try:
            with expecting_progress():
                for step in steps:
                    try:
                        loaded = next(loader)
                    except Exception as error:
                        loaded = [], _Summary(failure=as_run_error(error))
                    if cache:
                        cache.catch_up([sample for samples in loaded[0] for sample in samples])
                    batch = self._agree(step, *loaded)
                    loaded_any |= batch.samples > 0
                    if not loaded_any and step - steps_done >= min(self.order.steps_per_epoch, self.total_steps):
                        raise on_every_rank(AllSkipped("every sample was skipped; the warnings above say why"))
                    yield batch
                    if self.is_ended:
                        break
                if cache:
                    cache.write()
        finally:
            self._report()

    def __getitem__(self, step: int) -> tuple[list[list[S]], _Summary]:
        """Runs in a loader worker, whose exceptions torch would turn into a traceback."""
        try:
            return self._load(step)
        except Exception as error:
            return [], _Summary(failure=as_run_error(error))

    def _load(self, step: int) -> tuple[list[list[S]], _Summary]:
        indices = self.order.indices(step)
        costs = None if self._costs is None else self._costs[indices].tolist()
        is_padded = self._padded and self._lot < self.order.batch_size
        micro_batches, summary = [], _Summary()
        for lot in assign_to_ranks(indices, self._data_ranks, self._lot, costs, padded=is_padded)[self._rank]:
            samples = []
            for index in lot:
                try:
                    samples.append(self.dataset.load(index, self.order.epoch(step)))
                    samples[-1].source = int(self.sources.numbers[index]) if self.sources else 0
                except BadRow as error:
                    summary.problems.append(str(error))
            if cache := growing_cache_of(self.dataset):
                cache.look_up(samples)
            for sample in samples:
                summary.totals.update(samples=1, tokens=sample.tokens, count=sample.count)
                summary.notes.update(sample.notes)
                summary.scales[round(100 * sample.image_scale)] += 1
            micro_batches += self._pack(samples) if self._limits.tokens and samples else [samples]
        return micro_batches, summary

    def _pack(self, samples: list[S]) -> list[list[S]]:
        lengths = [sample.tokens for sample in samples]
        packed = pack(lengths, self._limits, padded=self._padded, in_order=not self._config.balance)
        return [[samples[position] for position in sorted(members)] for members in packed]

    def _agree(self, step: int, micro_batches: list[list[S]], own: _Summary) -> Batch[S]:
        if stop_signal():  # It comes first, since it may be what killed a worker.
            own.failure = stopped_by(stop_signal())
        own.branches = [frozenset().union(*(sample.branches for sample in samples)) for samples in micro_batches]
        summaries = ranks.gather(own)
        if failure := next((summary.failure for summary in summaries if summary.failure), None):
            raise on_every_rank(failure)
        loaded = [(summary.totals, summary.branches) for summary in summaries]
        if any(each != loaded[rank - rank % self._copies] for rank, each in enumerate(loaded)):
            message = (
                "ranks that share their samples have loaded different ones. Their nodes need the same files and cache"
            )
            raise on_every_rank(RunError(f"step {step}: {message}"))
        summaries = summaries[:: self._copies]
        problems = [problem for summary in summaries for problem in summary.problems]
        if problems and self._records:
            self._records.pinned.note_failed(problems)
        if problems and self._config.on_bad_row == "stop":
            raise on_every_rank(stop_for_bad_rows(problems))
        for problem in problems:
            if problem not in self._skipped:
                log.warning("skipped %s", problem)
        self._skipped.update(problems)
        for note, count in sum((summary.notes for summary in summaries), Counter[str]()).items():
            if note not in self._notes:
                log.warning("a sample %s; the total follows at the end", note)
            self._notes[note] += count
        is_first = set(self._scales) <= {100}
        for summary in summaries:
            self._scales.update(summary.scales)
        if is_first and step < self.total_steps and (smallest := min(self._scales, default=100)) < 100:
            log.info("an image was shrunk to %d%% of its width and height; the total follows at the end", smallest)

        totals = sum((summary.totals for summary in summaries), Counter[str]())
        # All ranks make as many forward passes as the busiest.
        by_pass = zip_longest(*(summary.branches for summary in summaries), fillvalue=frozenset[str]())
        branches = [frozenset[str]().union(*taken) for taken in by_pass]
        micro_batches += [[] for _ in branches[len(micro_batches) :]]
        room = (self._limits.tokens or 0) * len(branches) * self._data_ranks
        return Batch(
            step,
            [MicroBatch(*pair) for pair in zip(micro_batches, branches, strict=True)],
            samples=totals["samples"],
            tokens=totals["tokens"],
            count=totals["count"],
            fill=100 * totals["tokens"] / room if room else None,
            sources=self.sources.names if self.sources and len(self.sources.names) > 1 else (),
            copies=self._copies,
        )

    def _report(self) -> None:
        log_shrinking(self._scales)
        for note, count in self._notes.items():
            log.warning("%d time(s), a sample %s", count, note)
        if self._skipped:
            log.warning("%d row(s) failed to load and were skipped", len(self._skipped))


def _training_order(samples: int, sources: DataSources | None, config: BatchSettings) -> Order:
    seed, weights = config.seed if config.shuffle else None, config.data_weights
    if weights and not sources:
        raise InputError("this recipe's data has no `sources`, so it does not take --data-weights")
    if sources and weights and len(weights) != len(sources.names):
        raise InputError(f"--data-weights needs one number for each training source: {', '.join(sources.names)}")
    if not sources or set(weights) <= {1}:
        return Order(samples, config.global_batch_size, seed)
    order = MixedOrder(sources.numbers, weights, config.global_batch_size, seed)
    if not order.samples:
        raise InputError("--data-weights leaves no samples")
    return order


def micro_batch_size(config: BatchSettings) -> int:
    """In training, for this job's ranks and device."""
    return config.micro_batch_for(ranks.world_size(), on_cpu=resolve_device(config.device).type == "cpu")


def training_limits(config: BatchSettings) -> Limits:
    return Limits(micro_batch_size(config), config.token_limit())


def evaluation_batches(
    dataset: Dataset[S],
    config: BatchSettings,
    description: str = "evaluating",
    limits: Limits | None = None,
    *,
    alone: bool = False,
) -> Iterator[MicroBatch[S]]:
    """This rank's micro-batches of one pass in which every sample comes once. A `description` shows its progress."""
    batches = Batches(dataset, config, padded=True, evaluation=True, limits=limits, alone=alone)
    for batch in track(batches.after(0), description, batches.total_steps) if description else batches.after(0):
        for number, micro_batch in enumerate(batch.micro_batches):
            if number:
                ranks.stop_if_asked()
            yield micro_batch
