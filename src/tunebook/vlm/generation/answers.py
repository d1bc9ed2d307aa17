"""One pass over data: the loss of every sample and generated answers for all or some, or answers as they come."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tunebook.core.errors import on_every_rank
from tunebook.data.batches import AllSkipped, evaluation_batches
from tunebook.data.dataset import sources_of
from tunebook.hardware import ranks
from tunebook.settings.common import BatchSettings
from tunebook.settings.language import LanguageConfig
from tunebook.training.evaluation_pass import evaluating
from tunebook.vlm.generation.decoding import Generated, generate
from tunebook.vlm.inputs.samples import TextSample, with_stand_in
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.objectives.loss import next_token_loss
from tunebook.vlm.passes import Subset, TextDataset, batches_by_length, with_features

Prediction = dict[str, Any]


def generate_and_score(
    loaded: Loaded,
    dataset: TextDataset,
    config: LanguageConfig,
    describe: Callable[[TextSample, Generated], Prediction],
    *,
    stop_tokens: Collection[int],
    scored: bool = True,
    most_generated: int | None = None,
    generator: Callable[..., Sequence[Generated]] = generate,
) -> tuple[dict[int, Prediction], dict[str, float]]:
    """What `describe` makes of each answer, by sample index, and if `scored` the `loss`, also as `source/loss`.

    Rows gain a `confidence`, and if `scored` their summed `loss`, their `loss_tokens` and a `label_doubt`.
    `generator` has the arguments of `generate`. Every rank must call this.
    """
    model, dtype = loaded.model, loaded.dtype
    answer = partial(generator, model, stop_tokens=stop_tokens, max_new_tokens=config.max_new_tokens)
    # The same in every run, so that scores compare. RandomState's stream is frozen.
    shuffled = np.random.RandomState(0).permutation(len(dataset)).tolist()
    chosen = shuffled[:most_generated]
    rows: dict[int, Prediction] = {}
    losses: dict[int, Prediction] = {}
    samples_seen = 0
    with evaluating(model, dtype):
        for indices, generates in ((chosen, True), (shuffled[len(chosen) :], False)):
            for micro_batch in batches_by_length(dataset, indices, config):
                samples = with_features(loaded, with_stand_in(micro_batch, dataset.stand_in))
                own = samples[: len(micro_batch.samples)]
                samples_seen += len(own)
                if scored:
                    next_token_loss(model, samples, dtype)
                    losses |= {each.index: {"loss": float(each.loss or 0), "loss_tokens": each.count} for each in own}
                for sample, output in zip(
                    micro_batch.samples, answer(samples, dtype) if generates else (), strict=False
                ):
                    rows[sample.index] = describe(sample, output) | {"confidence": output.confidence}
                    if loss := losses.get(sample.index):
                        rows[sample.index] |= loss | {"label_doubt": _label_doubt(sample, output, loss["loss"])}
    if not sum(ranks.gather(samples_seen)):
        raise on_every_rank(AllSkipped("every sample was skipped; the warnings above say why"))
    losses, sources = ranks.gather_by_index(losses), sources_of(dataset)
    scores = _mean_loss([*losses.values()]) | (sources.scores(losses, _mean_loss) if sources else {})
    return ranks.gather_by_index(rows), scores if scored else {}


def _label_doubt(sample: TextSample, output: Generated, loss: float) -> float | None:
    """The log-odds of the model's answer against the reference. Unknown if the loss covers earlier answers too."""
    is_comparable = output.stopped and not sample.supervised[: sample.prompt_length].any()
    return sum(output.log_probabilities) + loss if is_comparable else None


def answers_as_they_come(
    loaded: Loaded,
    dataset: TextDataset,
    indices: Sequence[int],
    config: BatchSettings,
    answer: Callable[[list[TextSample]], Sequence[Prediction]],
) -> Iterator[dict[int, Prediction]]:
    """After each batch, all ranks' rows by sample index. `answer` gets dummy samples too. Every rank must iterate."""
    with evaluating(loaded.model, loaded.dtype), suppress(AllSkipped):
        selection = Subset(dataset, [*indices], np.ones(len(dataset)))
        for micro_batch in evaluation_batches(selection, config, "answering") if indices else ():
            rows = answer(with_features(loaded, with_stand_in(micro_batch, dataset.stand_in)))
            yield ranks.gather_by_index({each.index: row for each, row in zip(micro_batch.samples, rows, strict=False)})


def _mean_loss(rows: list[Prediction]) -> dict[str, float]:
    return {"loss": sum(row["loss"] for row in rows) / (sum(row["loss_tokens"] for row in rows) or 1)}
