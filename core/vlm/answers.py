"""One pass over data: the loss of every sample and generated answers for all or some, or answers as they come."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from tunebook.core.data.batches import AllSkipped, evaluation_batches
from tunebook.core.data.costs import sample_costs
from tunebook.core.data.samples import Dataset, MicroBatch
from tunebook.core.data.sampling import Limits
from tunebook.core.errors import on_every_rank
from tunebook.core.hardware import ranks
from tunebook.core.language_settings import LanguageConfig
from tunebook.core.model.parallel import compute_device
from tunebook.core.training.evaluation import evaluating
from tunebook.core.vlm.context_parallel import context_of
from tunebook.core.vlm.decoding import Generated, generate
from tunebook.core.vlm.loss import next_token_loss
from tunebook.core.vlm.parts import Loaded
from tunebook.core.vlm.pictures import Pictures
from tunebook.core.vlm.samples import FEATURES, TextSample, with_stand_in

Row = dict[str, Any]


class TextDataset(Dataset[TextSample], Protocol):
    def stand_in(self, branches: frozenset[str]) -> TextSample: ...


def generate_and_score(
    loaded: Loaded,
    dataset: TextDataset,
    config: LanguageConfig,
    describe: Callable[[TextSample, Generated], Row],
    *,
    stop_tokens: Collection[int],
    scored: bool = True,
    most_generated: int | None = None,
    generator: Callable[..., Sequence[Generated]] = generate,
) -> tuple[dict[int, Row], dict[str, float]]:
    """What `describe` makes of each answer, by sample index, and if `scored` the `loss`, also as `source/loss`.

    Rows gain a `confidence`, and if `scored` their summed `loss`, their `loss_tokens` and a `label_doubt`.
    `generator` has the arguments of `generate`. Every rank must call this.
    """
    model, dtype = loaded.model, loaded.dtype
    answer = partial(generator, model, stop_tokens=stop_tokens, max_new_tokens=config.max_new_tokens)
    # The same in every run, so that scores compare. RandomState's stream is frozen.
    shuffled = np.random.RandomState(0).permutation(len(dataset)).tolist()
    chosen = shuffled[:most_generated]
    rows: dict[int, Row] = {}
    losses: dict[int, Row] = {}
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
    losses, sources = ranks.gather_by_index(losses), getattr(dataset, "sources", None)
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
    config: LanguageConfig,
    answer: Callable[[list[TextSample]], Sequence[Row]],
) -> Iterator[dict[int, Row]]:
    """After each batch, all ranks' rows by sample index. `answer` gets stand-ins too. Every rank must iterate."""
    with evaluating(loaded.model, loaded.dtype), suppress(AllSkipped):
        selection = _Selection(dataset, [*indices], np.ones(len(dataset)))
        for micro_batch in evaluation_batches(selection, config, "answering") if indices else ():
            rows = answer(with_features(loaded, with_stand_in(micro_batch, dataset.stand_in)))
            yield ranks.gather_by_index({each.index: row for each, row in zip(micro_batch.samples, rows, strict=False)})


def _mean_loss(rows: list[Row]) -> dict[str, float]:
    return {"loss": sum(row["loss"] for row in rows) / (sum(row["loss_tokens"] for row in rows) or 1)}


def batches_by_length(
    dataset: TextDataset,
    indices: Sequence[int],
    config: LanguageConfig,
    description: str = "evaluating",
    limits: Limits | None = None,
) -> Iterator[MicroBatch[TextSample]]:
    """The longest come first, so that a lack of memory shows at once."""
    if not indices:
        return
    costs = sample_costs(dataset, indices) if config.balance else np.ones(len(dataset))
    with suppress(AllSkipped):  # of these only
        selection = _Selection(dataset, sorted(indices, key=lambda i: (-costs[i], i)), costs)
        yield from evaluation_batches(selection, config, description, limits)


@dataclass
class _Selection:
    dataset: TextDataset
    indices: list[int]
    costs: np.ndarray
    fingerprint: str = ""

    def __len__(self) -> int:
        return len(self.indices)

    def cost(self, index: int) -> int:
        return int(self.costs[self.indices[index]])

    def load(self, index: int, epoch: int) -> TextSample:
        return self.dataset.load(self.indices[index], epoch)


def with_features(loaded: Loaded, samples: list[TextSample]) -> list[TextSample]:
    """The tower runs once, for the loss and the generation together, unless each rank takes only some pictures."""
    if context_of(loaded.model):
        return samples
    features = iter(loaded.model.picture_features(Pictures(samples, compute_device(loaded.model), loaded.dtype)))
    return [replace(sample, media={FEATURES: next(features)}) if sample.media else sample for sample in samples]
