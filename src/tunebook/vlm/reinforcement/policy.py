"""The parts of a step of GRPO. A recipe's `grpo.py` calls them in order."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from tunebook.core.seeds import derive_seed
from tunebook.data.batches import Batches
from tunebook.data.samples import Batch, MicroBatch
from tunebook.hardware import ranks
from tunebook.hardware.memory import to_device
from tunebook.model.parallel import compute_device
from tunebook.scorers.judge import Judge, total
from tunebook.training.evaluation_pass import evaluating
from tunebook.training.run import Run
from tunebook.vlm.generation.grammar import grammar_for
from tunebook.vlm.generation.rows import Decoding
from tunebook.vlm.inputs.samples import TextSample, with_stand_in
from tunebook.vlm.kernels.packing import shares_prompts
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.objectives.loss import token_log_probabilities
from tunebook.vlm.passes import TextDataset
from tunebook.vlm.reinforcement.drawing import draw_outputs
from tunebook.vlm.reinforcement.groups import Group, agree_on, pack_groups
from tunebook.vlm.reinforcement.loaded_weights import LoadedWeights
from tunebook.vlm.reinforcement.watch import Drought, examples_of, figures_of, totals_of


class Prompts(TextDataset, Protocol):
    """It has a sample for each of its records."""

    stop_tokens: Collection[int]

    def decode(self, tokens: list[int]) -> str:
        """An output, without any reasoning."""


class Policy:
    """Every rank must construct this and call each method.

    Construct it before `run.start`, which replaces the loaded weights with a checkpoint's.
    """

    def __init__(self, loaded: Loaded, run: Run, batches: Batches[TextSample], judge: Judge) -> None:
        run.require_unstarted("Policy", "it would take the resumed weights for its reference")
        self._loaded, self._run, self._judge, self._config = loaded, run, judge, judge.config
        self._dataset: Prompts = batches.dataset  # type: ignore[assignment]
        self._temperature = self._config.temperature or 1.0
        self._reference = LoadedWeights(loaded.model) if self._config.beta else None
        self._drought, self._totals = Drought(self._config, batches.total_steps), Counter[str]()
        self._sums = torch.zeros(3, device=compute_device(loaded.model))  # trained tokens, their gaps, their KL terms

    def draw(self, batch: Batch[TextSample]) -> list[Group]:
        """This rank's. The outputs depend on the seed, the step and the row, and not on the ranks or micro-batches."""
        config, dataset, model_config = self._config, self._dataset, self._loaded.model.config
        decoding = Decoding(
            stop_tokens=dataset.stop_tokens,
            max_new_tokens=config.max_new_tokens,
            sampling=config.with_sampling(self._temperature, 1.0, derive_seed(config.seed, "outputs", batch.step)),
            # The update would look for an image to put in its place.
            forbidden=[getattr(model_config, "image_token_id", -1)],
            tempered=True,
            grammar=grammar_for(dataset, config),
        )
        drawn = draw_outputs(self._loaded, batch, dataset.stand_in, decoding, config.draws, config.eval_batch_size)
        return [Group(prompt, own, [dataset.decode(each.tokens) for each in own]) for prompt, own in drawn]

    def score(self, groups: Sequence[Group]) -> None:
        """Gives each its `rewards`. Ranks that have the same row take the same values, even from a random scorer."""
        choices = self._config.rewards

        def scores_of(group: Group) -> list[dict[str, float]]:
            outputs = [(text, output.stopped) for text, output in zip(group.texts, group.outputs, strict=True)]
            return self._judge.score(group.prompt.index, outputs, choices)

        by_rank = ranks.together(lambda: {group.prompt.index: scores_of(group) for group in groups})
        found = {index: scores for own in by_rank for index, scores in own.items()}
        for group in groups:
            group.scores = found[group.prompt.index]
            group.rewards = np.array([total(scores, choices) for scores in group.scores])

    def batch_of(self, groups: Sequence[Group], batch: Batch[TextSample]) -> Batch[TextSample]:
        """What to train on, given the `advantages`. Without a KL term, an output that has none needs no pass.

        Its tokens still count in the loss's divisor.
        """
        self._totals = totals_of(groups, batch.copies)
        self._run.show_groups(batch.step, lambda: examples_of(groups, self._judge.records))
        self._drought.note(self._totals)
        draws = [[draw for draw in group.draws() if draw.advantage or self._reference] for group in groups]
        options = {"shared": shares_prompts(self._loaded.model), "padded": self._loaded.padded}
        micro_batches = agree_on(pack_groups(draws, self._config, **options))
        if self._reference:
            with self._reference.in_place(), evaluating(self._loaded.model, self._loaded.dtype):
                for micro_batch in micro_batches:
                    own: Any = micro_batch.samples
                    parts = self._log_probabilities(micro_batch).split([*(draw.count for draw in own), 0])
                    for draw, part in zip(own, parts, strict=False):
                        draw.in_reference = part
        tokens = self._totals["tokens"]
        return replace(batch, micro_batches=micro_batches, tokens=tokens, count=tokens, fill=None, sources=())

    def _log_probabilities(self, micro_batch: MicroBatch[TextSample]) -> torch.Tensor:
        samples = with_stand_in(micro_batch, self._dataset.stand_in)
        return token_log_probabilities(self._loaded, samples, temperature=self._temperature)

    def loss_sum(self, micro_batch: MicroBatch[TextSample]) -> torch.Tensor:
        """The step divides it by the count of all drawn tokens, over all ranks."""
        scores, draws = self._log_probabilities(micro_batch), list[Any](micro_batch.samples)
        if not draws:
            return scores.sum()
        by_token = torch.tensor([(draw.advantage, sampled) for draw in draws for sampled in draw.as_sampled])
        advantages, as_sampled = to_device(by_token, scores.device).T
        divergences = torch.zeros_like(advantages)
        if self._reference:
            differences = torch.cat([draw.in_reference for draw in draws]) - scores
            divergences = differences.exp() - differences - 1
        figures = [torch.ones_like(advantages), (scores - as_sampled).abs(), divergences]
        self._sums += torch.stack(figures).detach().sum(dim=1)
        # These weights drew the outputs, so the ratio is 1 and needs no clipping. It carries the gradient.
        ratios = (scores - scores.detach()).exp()
        return (ratios * ((self._config.beta or 0) * divergences - advantages)).sum()

    def figures(self) -> dict[str, float]:
        """Of the step that has just ended."""
        tokens, gap, divergence = ranks.sum_over_ranks(self._sums).tolist()
        self._sums.zero_()
        trained = {"sampler_gap": gap, **({"kl": divergence} if self._reference else {})} if tokens else {}
        return figures_of(self._totals, self._config) | {name: value / tokens for name, value in trained.items()}
