"""The samples that a plan is made for: the heaviest of the data, or else the heaviest that the flags allow."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from tunebook.core.errors import BadRow, log
from tunebook.data.batches import Batches
from tunebook.data.costs import sample_costs
from tunebook.data.sampling import Limits, assign_to_ranks, pack
from tunebook.hardware import ranks
from tunebook.settings.language import LanguageConfig, PreferenceSettings
from tunebook.settings.rewards import draws_in_training
from tunebook.vlm.building.parts import Parts
from tunebook.vlm.generation.stream import prompts_at_once
from tunebook.vlm.inputs.samples import TextSample, join_media, paired, tokens_run
from tunebook.vlm.passes import TextDataset
from tunebook.vlm.reinforcement.groups import Draw, continued, pack_groups

# For training and for evaluation.
Data = tuple[TextDataset | None, TextDataset | None]
NO_DATA: Data = None, None
MOST_SURVEYED = 50_000


@dataclass(frozen=True)
class Workload:
    """Its samples' pixels are on the meta device."""

    # Lots of samples, each of which is one rank's part of a step. Empty if nothing trains.
    lots: list[list[TextSample]] = field(default_factory=list)
    # Groups of samples to fill an evaluation batch from. Empty if nothing is evaluated.
    held_out: list[list[TextSample]] = field(default_factory=list)
    data_ranks: int = 1  # that the lots were dealt to
    steps: int | None = None
    # For GRPO: the groups that are drawn for each of the lots.
    groups: list[list[list[Draw]]] = field(default_factory=list)

    @property
    def longest(self) -> int:
        return max((sample.tokens for lot in self.lots for sample in lot), default=0)

    def _lots_for(self, data_ranks: int) -> Iterator[list[TextSample]]:
        return (self._share(_longest_first(lot), data_ranks) for lot in self.lots)

    def _share(self, lot: list[Any], data_ranks: int) -> list[Any]:
        """On more ranks a lot keeps its first members, and on fewer it gets them again."""
        return [*islice(cycle(lot), math.ceil(len(lot) * self.data_ranks / data_ranks))]

    def with_groups(self, config: LanguageConfig) -> "Workload":
        lots = self.lots if draws_in_training(config) else []
        return replace(self, groups=[[fullest_group(each, config) for each in _longest_first(lot)] for lot in lots])

    def micro_batches(self, config: LanguageConfig, data_ranks: int, *, padded: bool) -> tuple[list[Any], bool]:
        """The heaviest ones, and whether a step has several."""
        limits = Limits(config.micro_batch_size or config.global_batch_size, config.token_limit())
        by_lot: list[Any] = [
            packed_groups(self._share(groups, data_ranks), config, padded) for groups in self.groups
        ] or [_packed(lot, limits, padded) for lot in self._lots_for(data_ranks)]
        accumulates = any(len(each) > 1 for each in by_lot)
        return _heaviest([micro_batch for each in by_lot for micro_batch in each], padded), accumulates

    def evaluation_batches(self, config: LanguageConfig, *, padded: bool) -> list[tuple[list[TextSample], int]]:
        """The heaviest ones, each with the rows in the cache. Unless a flag says how many, one will do."""
        rows = min(config.eval_batch_size or 1, max(map(len, self.held_out), default=1))
        size = config.planned_rows if padded else prompts_at_once(config.eval_batch_size or 1)
        limits = Limits(size, config.eval_batch_tokens)
        batches = [batch for group in self.held_out for batch in _packed(group, limits, True)]
        found = [(batch, rows) for batch in _heaviest(batches, True)]
        if self.groups:  # The cache must hold a group.
            rows, prompts = (
                config.eval_batch_size or draws_in_training(config),
                [[each] for lot in self.lots for each in lot],
            )
            found += [(batch * rows if padded else batch, rows) for batch in _heaviest(prompts, True)]
        return found

    def largest_lot_bytes(self, data_ranks: int) -> int:
        return max((sum(map(_pixel_bytes, lot)) for lot in self._lots_for(data_ranks)), default=0)


def _longest_first(samples: list[TextSample]) -> list[TextSample]:
    return sorted(samples, key=lambda sample: -sample.tokens)


def _packed(samples: list[TextSample], limits: Limits, padded: bool) -> list[list[TextSample]]:
    packed = pack([sample.tokens for sample in samples], limits, padded=padded, in_order=False)
    return [[samples[position] for position in members] for members in packed]


def fullest_group(prompt: TextSample, config: LanguageConfig) -> list[Draw]:
    """Every output reaches the length cap."""
    return [continued(prompt, [0] * config.max_new_tokens, object())] * draws_in_training(config)


def packed_groups(groups: list[list[Draw]], config: LanguageConfig, padded: bool) -> list[list[Draw]]:
    return pack_groups(groups, config, shared=not padded and config.attn_impl in ("auto", "sdpa"), padded=padded)


def _pixel_bytes(sample: TextSample) -> int:
    return sum(value.nbytes for value in sample.media.values())


def _heaviest(batches: list[list[TextSample]], padded: bool) -> list[list[TextSample]]:
    """The one with the most tokens, and the one with the most pixels."""

    def tokens(samples: list[TextSample]) -> int:
        lengths = [sample.tokens for sample in samples]
        return len(lengths) * max(lengths) if padded else tokens_run(samples)

    def pixels(samples: list[TextSample]) -> int:
        return sum(map(_pixel_bytes, samples))

    orders: list[Callable[[list[TextSample]], Any]] = [
        lambda b: (tokens(b), pixels(b)),
        lambda b: (pixels(b), tokens(b)),
    ]
    return [*{id(found): found for found in (max(batches, key=order) for order in orders if batches)}.values()]


def find_workload(
    data: Data, config: LanguageConfig, world_size: int, model_config: Any, parts: Parts, *, training: bool
) -> Workload:
    """Every rank must call this."""
    (dataset, held_out), data_ranks = data, config.data_ranks(world_size)
    if dataset is None and held_out is None:
        fullest = _fullest_samples(model_config, parts, config)
        is_paired = isinstance(config, PreferenceSettings) and config.trains_on_pairs
        trained = [paired(sample, sample, training=True) if is_paired else sample for sample in fullest]
        lots = [[sample] * math.ceil(config.global_batch_size / data_ranks) for sample in trained] * training
        return Workload(lots, [[sample] * config.planned_rows for sample in fullest], data_ranks).with_groups(config)

    workload = Workload(data_ranks=data_ranks)
    if dataset is not None:
        batches = Batches(dataset, replace(config, device="cpu"), limits=Limits(1), planned_ranks=world_size)
        lots = [_load(dataset, lot) for lot in _heavy_lots(batches, data_ranks)]
        workload = replace(workload, lots=[*filter(None, lots)], steps=batches.total_steps)
    if held_out is not None:
        costs = sample_costs(held_out, range(len(held_out))[:MOST_SURVEYED])
        longest = _load(held_out, np.argsort(-costs, kind="stable")[: config.planned_rows].tolist())
        workload = replace(workload, held_out=[longest] if longest else [])
    return workload.with_groups(config)


def _heavy_lots(batches: Batches[Any], data_ranks: int) -> list[list[int]]:
    """The fullest lot of the heaviest step, and the lot with the longest sample."""
    order = batches.order
    count = min(batches.total_steps, order.steps_per_epoch)
    if count > (most := max(1, MOST_SURVEYED // order.batch_size)):
        log.info("the plan goes by the first %d steps; a later sample may be longer", count := most)
    steps = [order.indices(step + 1) for step in range(count)]
    costs = sample_costs(batches.dataset, [index for step in steps for index in step])

    def heaviest(measure: Callable[[np.ndarray], Any]) -> list[int]:
        step = max(steps, key=lambda indices: measure(costs[indices]))
        lots = [lot for (lot,) in assign_to_ranks(step, data_ranks, len(step), costs[step].tolist()) if lot]
        return max(lots, key=lambda indices: measure(costs[indices]))

    fullest, with_longest = heaviest(np.sum), heaviest(np.max)
    return [fullest] if fullest == with_longest else [fullest, with_longest]


def _load(dataset: TextDataset, indices: Sequence[int]) -> list[TextSample]:
    """On the first rank only."""
    samples = []
    for index in indices if ranks.is_main() else ():
        with suppress(BadRow):  # The run itself reports it.
            sample = dataset.load(index, 0)
            media = {name: each.to("meta") if each.is_floating_point() else each for name, each in sample.media.items()}
            samples.append(replace(sample, media=media))
    return samples


def _fullest_samples(model_config: Any, parts: Parts, config: LanguageConfig) -> list[TextSample]:
    """Of --seq-length, all supervised, and full of each of the recipe's largest images."""
    samples, length = [], config.sample_tokens or config.seq_length
    for media, tokens in parts.largest_pictures(model_config, config) if not config.sample_tokens else ():
        if count := (length - 1) // tokens:
            sample = replace(text_sample(length), media=join_media([media] * count), prompt_length=length)
            sample.input_ids[1 : 1 + count * tokens] = model_config.image_token_id
            samples.append(sample)
    return samples or [replace(text_sample(length), prompt_length=length)]


def text_sample(tokens: int) -> TextSample:
    """Supervised wherever it can be."""
    positions = torch.arange(tokens)
    return TextSample(
        index=0,
        tokens=tokens,
        count=tokens - 1,
        input_ids=torch.zeros_like(positions),
        supervised=positions > 0,
        positions=positions[None],
        prompt_length=1,
    )
