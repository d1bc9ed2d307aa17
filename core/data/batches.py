"""Loads each step's samples ahead of time, and agrees on the step's totals with the other ranks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic

from tunebook.core.console import log, track
from tunebook.core.data.records import stop_for_bad_rows
from tunebook.core.data.samples import Batch, Dataset, MicroBatch, S
from tunebook.core.data.sampling import Order, assign_to_ranks
from tunebook.core.data.workers import load_ahead
from tunebook.core.errors import BadRow, InputError
from tunebook.core.hardware import ranks
from tunebook.core.hardware.device import resolve_device
from tunebook.core.settings import BatchSettings


class AllSkipped(InputError):
    """--on-bad-row skip has left nothing."""


@dataclass
class _Summary:
    """What a rank tells the others about its part of a step."""

    branches: list[frozenset[str]] = field(default_factory=list)
    totals: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)


class Batches(Generic[S]):
    """The batches of a run. `padded` says that a micro-batch is padded to its longest sample instead of packed."""

    def __init__(
        self, dataset: Dataset[S], config: BatchSettings, *, padded: bool = False, evaluation: bool = False
    ) -> None:
        self.dataset = dataset
        self._config, self._padded = config, padded
        self._rank, self._world_size = ranks.rank(), ranks.world_size()
        self._device = resolve_device(config.device)
        self._notes: Counter[str] = Counter()
        self._skipped: set[str] = set()
        if evaluation:
            self._micro_batch_size = config.eval_batch_size
            self.order = Order(len(dataset), config.eval_batch_size * self._world_size, seed=None)
            self.total_steps = self.order.steps_per_epoch
        else:
            self._micro_batch_size = micro_batch_size(config)
            self.order = Order(len(dataset), config.global_batch_size, config.seed if config.shuffle else None)
            self.total_steps = config.train_iters or (config.epochs or 1) * self.order.steps_per_epoch

    def after(self, steps_done: int) -> Iterator[Batch[S]]:
        """Every rank must iterate in step."""
        steps = range(steps_done + 1, self.total_steps + 1)
        loader = load_ahead(self, steps, self._config.num_workers, self._device)
        loaded_any = False
        try:
            for step, loaded in zip(steps, loader, strict=False):
                batch = self._agree(step, *loaded)
                loaded_any |= batch.samples > 0
                if not loaded_any and step - steps_done >= min(self.order.steps_per_epoch, self.total_steps):
                    raise AllSkipped("every sample was skipped; the warnings above say why")
                yield batch
        finally:
            self._report()

    def __getitem__(self, step: int) -> tuple[list[list[S]], _Summary]:
        """Runs in a loader worker."""
        indices = self.order.indices(step)
        has_choice = self._config.balance and len(indices) > self._micro_batch_size
        costs = [self._cost(index) for index in indices] if has_choice else None
        mine = assign_to_ranks(indices, self._world_size, self._micro_batch_size, costs, padded=self._padded)[
            self._rank
        ]

        micro_batches, summary = [], _Summary()
        for members in mine:
            samples = []
            for index in members:
                try:
                    samples.append(self.dataset.load(index, self.order.epoch(step)))
                except BadRow as error:
                    summary.problems.append(str(error))
            for sample in samples:
                summary.totals.update(samples=1, tokens=sample.tokens, count=sample.count)
                summary.notes.update(sample.notes)
            summary.branches.append(frozenset().union(*(sample.branches for sample in samples)))
            micro_batches.append(samples)
        return micro_batches, summary

    def _cost(self, index: int) -> int:
        try:
            return self.dataset.cost(index)
        except BadRow:
            return 0  # The rank that loads it reports it.

    def _agree(self, step: int, micro_batches: list[list[S]], own: _Summary) -> Batch[S]:
        summaries = ranks.gather(own)
        problems = [problem for summary in summaries for problem in summary.problems]
        if problems and self._config.on_bad_row == "stop":
            raise stop_for_bad_rows(problems)
        for problem in problems:
            if problem not in self._skipped:
                log.warning("skipped %s", problem)
        self._skipped.update(problems)
        for note, count in sum((summary.notes for summary in summaries), Counter[str]()).items():
            if note not in self._notes:
                log.warning("a sample %s; the total follows at the end", note)
            self._notes[note] += count

        totals = sum((summary.totals for summary in summaries), Counter[str]())
        branches = [frozenset[str]().union(*taken) for taken in zip(*(s.branches for s in summaries), strict=True)]
        return Batch(
            step,
            [MicroBatch(*pair) for pair in zip(micro_batches, branches, strict=True)],
            samples=totals["samples"],
            tokens=totals["tokens"],
            count=totals["count"],
            ends_epoch=step % self.order.steps_per_epoch == 0,
        )

    def _report(self) -> None:
        for note, count in self._notes.items():
            log.warning("%d time(s), a sample %s", count, note)
        if self._skipped:
            log.warning("%d row(s) failed to load and were skipped", len(self._skipped))


def micro_batch_size(config: BatchSettings) -> int:
    """In training, for this job's ranks and device."""
    return config.micro_batch_for(ranks.world_size(), on_cpu=resolve_device(config.device).type == "cpu")


def evaluation_batches(
    dataset: Dataset[S], config: BatchSettings, description: str = "evaluating"
) -> Iterator[MicroBatch[S]]:
    """This rank's micro-batches of one pass in which every sample comes exactly once."""
    batches = Batches(dataset, config, padded=True, evaluation=True)
    for batch in track(batches.after(0), description, batches.total_steps):
        yield from batch.micro_batches
