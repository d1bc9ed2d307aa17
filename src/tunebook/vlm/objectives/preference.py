"""DPO and SimPO: a chosen answer is to become likelier than a rejected one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from tunebook.core.files import digest
from tunebook.data.batches import Batches
from tunebook.data.samples import note_losses
from tunebook.evaluation.result import Evaluation
from tunebook.hardware import ranks
from tunebook.hardware.memory import to_device
from tunebook.model.parallel import compute_device
from tunebook.settings.language import PreferenceConfig
from tunebook.settings.marks import Affects
from tunebook.sources.run_files import REFERENCE_FILE
from tunebook.training.run import Run
from tunebook.vlm.inputs.samples import TextSample
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.objectives.reference import ReferenceScores, answer_lengths, answer_sums, score_pairs

DEFAULT_BETA = {"dpo": 0.1, "simpo": 2.0}
FIGURES = ("margin", "ranked_rightly", "chosen_log_probability", "rejected_log_probability")


class Preference:
    """Every rank must construct this and call each method.

    Construct it before `run.start`, which replaces the loaded weights with a checkpoint's. `held_out` is a dataset
    whose `records` each have a `rejected`, which is None unless they are a pair.
    """

    def __init__(
        self, loaded: Loaded, run: Run, batches: Batches[TextSample], held_out: Any, config: PreferenceConfig
    ) -> None:
        run.require_unstarted("Preference", "it would take the resumed weights for its reference")
        self._loaded, self._held_out, self._config = loaded, held_out, config
        self._totals = torch.zeros(len(FIGURES) + 1, device=compute_device(loaded.model))
        self._held_out_pairs = [n for n in range(len(held_out or ())) if held_out.records[n].rejected is not None]
        self._references = self._held_out_references = None
        if config.objective == "dpo":
            settings = config.values(config.affecting(Affects.INPUT | Affects.OUTPUTS, "train"))
            basis = run.args["identity"], settings | {"dtype": loaded.dtype}
            stored, dataset = ReferenceScores(run.folder / REFERENCE_FILE, loaded, config), batches.dataset
            self._references = stored.get(digest(basis), dataset, _trained_on(batches))  # type: ignore[arg-type]
            if self._held_out_pairs:
                key = digest(basis, held_out.fingerprint)
                self._held_out_references = stored.get(key, held_out, np.array(self._held_out_pairs))

    def loss_sum(self, pairs: Sequence[TextSample], scores: torch.Tensor) -> torch.Tensor:
        """`scores` are the `token_log_probabilities` of `both_answers`."""
        losses, totals = self._compare(pairs, answer_sums(pairs, scores), self._references)
        self._totals += totals
        return note_losses(pairs, losses)

    def _compare(
        self, pairs: Sequence[TextSample], sums: torch.Tensor, references: np.ndarray | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each pair's loss; and the sums of the FIGURES, with the number of pairs. Column 0 is the chosen answer's."""
        config, indices = self._config, [pair.index for pair in pairs]
        means = sums / to_device(answer_lengths(pairs), sums.device)
        if references is None:  # SimPO
            rewards, target = means, config.simpo_gamma
        else:
            rewards, target = sums - to_device(torch.from_numpy(references[indices]).nan_to_num(), sums.device), 0.0
        margins = (config.beta or DEFAULT_BETA[config.objective]) * (rewards[:, 0] - rewards[:, 1])
        losses = -functional.logsigmoid(margins - target) - config.sft_weight * means[:, 0]

        # A row that failed to load for the reference was reported as skipped then, and stays so.
        usable = torch.ones(len(pairs)) if references is None else torch.from_numpy(references[indices, 0]).isfinite()
        weights = to_device(usable.float(), sums.device)
        figures = torch.stack([margins, 100.0 * (margins > 0), *means.T, weights]).detach()
        return losses * weights, (figures * weights).sum(dim=1)

    def end_step(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the means over the step's pairs."""
        totals, self._totals = self._totals, torch.zeros_like(self._totals)
        return {**metrics, **_means(totals)}

    def with_held_out(self, evaluation: Evaluation) -> Evaluation:
        """Adds the same means over the held-out rows that are pairs."""
        totals = torch.zeros_like(self._totals)
        for pairs, sums in score_pairs(self._loaded, self._held_out, self._held_out_pairs, self._config, "ranking"):
            totals += self._compare(pairs, sums, self._held_out_references)[1]
        return replace(evaluation, scores=evaluation.scores | _means(totals))


def _means(totals: torch.Tensor) -> dict[str, float]:
    *sums, count = ranks.sum_over_ranks(totals).tolist()
    return {name: total / count for name, total in zip(FIGURES, sums, strict=True) if count}


def _trained_on(batches: Batches[TextSample]) -> np.ndarray:
    """A short run on much data needs few of its pairs."""
    is_used = np.zeros(len(batches.dataset), dtype=bool)
    for step in range(1, batches.total_steps + 1):
        is_used[batches.order.indices(step)] = True
    return np.flatnonzero(is_used)
