"""Answers to some of a dataset's samples, as they come."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from tunebook.console import counting
from tunebook.data.costs import sample_costs
from tunebook.data.sampling import Limits
from tunebook.hardware import ranks
from tunebook.settings.common import EVAL_BATCH_SIZE, BatchSettings
from tunebook.training.evaluation_pass import evaluating
from tunebook.vlm.generation.cached_passes import takes_slots
from tunebook.vlm.generation.decoding import generate
from tunebook.vlm.generation.engine import Engine
from tunebook.vlm.generation.rows import Decoding, Generated
from tunebook.vlm.inputs.samples import STAND_IN, TextSample, with_stand_in
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.objectives.loss import next_token_loss
from tunebook.vlm.passes import TextDataset, batches_by_length, batches_in_order, with_features

MOST_MEASURED = 32  # A longer prompt that comes later waits for a new cache.
REFILLS = 4  # New prompts run together once so small a part of the slots is free.

Generator = Callable[..., Sequence[Generated]]
Outputs = tuple[TextSample, list[Generated]]


def answers_as_they_come(
    loaded: Loaded,
    dataset: TextDataset,
    indices: Sequence[int],
    config: BatchSettings,
    answer: Callable[[list[TextSample]], Sequence[Any]],
    *,
    batches: Callable[..., Any] = batches_in_order,
) -> Iterator[dict[int, Any]]:
    """After each batch, all ranks' rows by sample index. `answer` gets dummy samples too. Every rank must iterate."""
    with evaluating(loaded.model, loaded.dtype):
        for micro_batch in batches(dataset, indices, config):
            rows = answer(with_features(loaded, with_stand_in(micro_batch, dataset.stand_in)))
            yield ranks.gather_by_index({each.index: row for each, row in zip(micro_batch.samples, rows, strict=False)})


def generate_rows(
    loaded: Loaded,
    dataset: TextDataset,
    indices: Sequence[int],
    config: BatchSettings,
    generator: Generator,
    describe: Callable[[TextSample, list[Generated]], Any],
    *,
    draws: int = 1,
    scored: bool = False,
    longest_first: bool = False,
) -> Iterator[dict[int, Any]]:
    """Whenever some samples are done: what `describe` makes of each one's outputs, from all ranks and by index.

    `generator` takes the model, samples and the dtype. A `partial` of `generate` is batched continuously, and any other
    function gets one batch after the other. If `scored`, samples have their `loss`. Every rank must iterate.
    """
    model, dtype, batches = loaded.model, loaded.dtype, batches_by_length if longest_first else batches_in_order

    def answer(samples: list[TextSample]) -> list[Any]:
        if scored:
            next_token_loss(model, samples, dtype)
        outputs = [*generator(model, _copies(samples, draws), dtype)]
        own = [sample for sample in samples if sample.index != STAND_IN]
        return [describe(sample, outputs[n * draws : (n + 1) * draws]) for n, sample in enumerate(own)]

    if (
        not (isinstance(generator, partial) and generator.func is generate and takes_slots(model))
        or (decoding := Decoding(**generator.keywords)).score_filter
    ):
        yield from answers_as_they_come(loaded, dataset, indices, config, answer, batches=batches)
    elif indices:
        with evaluating(model, dtype), counting("answering", len(indices)) as advance:
            engine = Engine(model, dtype, decoding, config.eval_batch_size)
            for done in _refilling(engine, loaded, dataset, indices, config, batches, draws, scored):
                yield (rows := ranks.gather_by_index({each.index: describe(each, outputs) for each, outputs in done}))
                for _ in rows:
                    advance()


def _copies(samples: list[TextSample], draws: int) -> list[TextSample]:
    return [sample for sample in samples for _ in range(draws)]


def prompts_at_once(rows: int, draws: int = 1) -> int:
    """For an engine with so many slots."""
    return min(EVAL_BATCH_SIZE, math.ceil(rows / REFILLS / draws))


def _refilling(
    engine: Engine,
    loaded: Loaded,
    dataset: TextDataset,
    indices: Sequence[int],
    config: BatchSettings,
    batches: Callable[..., Any],
    draws: int,
    scored: bool,
) -> Iterator[list[Outputs]]:
    """This rank's finished samples, whenever any rank has some."""
    outputs_here = draws * math.ceil(len(indices) / config.data_ranks(ranks.world_size()))
    rows = engine.expect(int(sample_costs(dataset, indices[:MOST_MEASURED]).max()), outputs_here)
    limits = Limits(prompts_at_once(rows, draws), config.token_limit(evaluation=True))
    prepared = (
        with_features(loaded, with_stand_in(micro_batch, dataset.stand_in))
        for micro_batch in batches(dataset, indices, config, "", limits)
    )
    early = chain.from_iterable(engine.add(_copies(samples, draws), scored=scored) for samples in prepared)
    outputs: dict[int, dict[int, Generated]] = defaultdict(dict)
    for finished in chain(early, engine.finish()):
        done = []
        for row in finished:
            outputs[row.sample.index][row.draw] = row.output()
            if len(own := outputs[row.sample.index]) == draws:
                done.append((row.sample, [own[draw] for draw in range(draws)]))
                del outputs[row.sample.index]
        yield done
