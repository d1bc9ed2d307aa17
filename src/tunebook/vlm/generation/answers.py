"""One pass over data: the loss of every sample and generated answers for all or some."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from tunebook.core.errors import on_every_rank
from tunebook.data.batches import AllSkipped
from tunebook.data.dataset import sources_of
from tunebook.evaluation.measures import Measure
from tunebook.settings.language import LanguageConfig
from tunebook.vlm.generation.decoding import generate
from tunebook.vlm.generation.rows import Generated
from tunebook.vlm.generation.stream import Generator, answers_as_they_come, generate_rows
from tunebook.vlm.inputs.samples import TextSample
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.objectives.loss import next_token_loss
from tunebook.vlm.passes import TextDataset, batches_by_length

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
    generator: Generator = generate,
) -> tuple[dict[int, Prediction], dict[str, float]]:
    """What `describe` makes of each answer, by sample index, and if `scored` the `loss`, also as `source/loss`.

    Rows gain a `confidence`, and if `scored` their summed `loss`, their `loss_tokens` and a `label_doubt`.
    `generator` has the arguments of `generate`. Every rank must call this.
    """
    # The same in every run, so that scores compare. RandomState's stream is frozen.
    shuffled = np.random.RandomState(0).permutation(len(dataset)).tolist()
    chosen = shuffled[:most_generated]

    def row_of(sample: TextSample, outputs: list[Generated]) -> Prediction:
        row = describe(sample, outputs[0]) | {"confidence": outputs[0].confidence}
        return row | _loss_of(sample) | {"label_doubt": _label_doubt(sample, outputs[0])} if scored else row

    answer = partial(generator, stop_tokens=stop_tokens, max_new_tokens=config.max_new_tokens)
    parts = generate_rows(loaded, dataset, chosen, config, answer, row_of, scored=scored, longest_first=True)
    rows = dict(sorted(item for part in parts for item in part.items()))
    others = _losses(loaded, dataset, shuffled[len(chosen) :], config) if scored else {}
    if not (rows or others) and (scored or chosen):
        raise on_every_rank(AllSkipped("every sample was skipped; the warnings above say why"))
    if not scored:
        return rows, {}
    losses = {
        index: {key: row[key] for key in ("loss", "loss_tokens")} for index, row in sorted((rows | others).items())
    }
    sources = sources_of(dataset)
    return rows, _mean_loss([*losses.values()]) | (sources.scores(losses, _mean_loss) if sources else {})


def with_losses(scores: dict[str, Any], losses: dict[str, float]) -> dict[str, Any]:
    """The `loss` comes first, and each source's after the scores. A server gives none."""
    return {name: loss for name, loss in losses.items() if name == "loss"} | scores | losses


def loss_measure(rows: list[Prediction]) -> dict[str, Measure]:
    """For an `Evaluation`, if the rows have a loss."""
    if not all("loss" in row for row in rows):
        return {}
    return {"loss": Measure([row["loss"] for row in rows], [row["loss_tokens"] for row in rows], True)}


def _losses(loaded: Loaded, dataset: TextDataset, indices: list[int], config: LanguageConfig) -> dict[int, Prediction]:
    def score(samples: list[TextSample]) -> list[Prediction]:
        next_token_loss(loaded.model, samples, loaded.dtype)
        return [*map(_loss_of, samples)]

    parts = answers_as_they_come(loaded, dataset, indices, config, score, batches=batches_by_length)
    return {index: row for part in parts for index, row in part.items()}


def _loss_of(sample: TextSample) -> Prediction:
    return {"loss": float(sample.loss or 0), "loss_tokens": sample.count}


def _label_doubt(sample: TextSample, output: Generated) -> float | None:
    """The log-odds of the model's answer against the reference. Unknown if the loss covers earlier answers too."""
    is_comparable = output.stopped and not sample.supervised[: sample.prompt_length].any()
    return sum(output.log_probabilities) + float(sample.loss or 0) if is_comparable else None


def _mean_loss(rows: list[Prediction]) -> dict[str, float]:
    return {"loss": sum(row["loss"] for row in rows) / (sum(row["loss_tokens"] for row in rows) or 1)}
