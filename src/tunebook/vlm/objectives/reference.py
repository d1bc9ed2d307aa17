"""DPO's reference: how likely each answer was before step 1. These numbers take the place of a second model."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch

from tunebook.core.errors import RunError, log, on_every_rank
from tunebook.core.files import new_file
from tunebook.core.seeds import derive_seed
from tunebook.data.batches import training_limits
from tunebook.hardware import ranks
from tunebook.settings.common import BatchSettings
from tunebook.training.evaluation_pass import evaluating
from tunebook.vlm.inputs.samples import TextSample, both_answers, with_stand_in
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.objectives.loss import token_log_probabilities
from tunebook.vlm.passes import TextDataset, batches_by_length

SECONDS_BETWEEN_WRITES = 60


def answer_lengths(pairs: Sequence[TextSample]) -> torch.Tensor:
    """[pairs, 2]: the supervised tokens of the chosen answer and of the rejected one."""
    return torch.tensor([int(each.supervised.sum()) for each in both_answers(pairs)], dtype=torch.long).view(-1, 2)


def answer_sums(pairs: Sequence[TextSample], scores: torch.Tensor) -> torch.Tensor:
    """[pairs, 2], from the `token_log_probabilities` of `both_answers`."""
    # With an empty part at the end, a rank that has no pair keeps its graph.
    parts = scores.split([*answer_lengths(pairs).flatten().tolist(), 0])
    return torch.stack([part.sum() for part in parts])[:-1].view(-1, 2)


def score_pairs(
    loaded: Loaded, dataset: TextDataset, indices: Sequence[int], config: BatchSettings, description: str
) -> Iterator[tuple[list[TextSample], torch.Tensor]]:
    """This rank's pairs and their `answer_sums`, no more at a time than in training. Every rank must iterate."""
    limits, share = training_limits(config), config.global_batch_size // config.data_ranks(ranks.world_size())
    limits = replace(limits, samples=min(limits.samples, share))
    with evaluating(loaded.model, loaded.dtype):
        for micro_batch in batches_by_length(dataset, indices, config, description, limits):
            samples = both_answers(with_stand_in(micro_batch, dataset.stand_in))
            yield micro_batch.samples, answer_sums(micro_batch.samples, token_log_probabilities(loaded, samples))


def _inputs(dataset: Any, indices: np.ndarray) -> np.ndarray:
    """A number for what the model is asked in each sample. The ranks share the work, which reads every image."""
    own = indices[ranks.rank() :: ranks.world_size()].tolist()
    found = ranks.gather_by_index({index: derive_seed(dataset.identify(index)[1]) for index in own})
    return np.array([found[index] for index in indices.tolist()], np.int64)


class ReferenceScores:
    """Arrays by key. A key must be a digest of all that decides them. Every rank must call each method."""

    def __init__(self, path: Path, loaded: Loaded, config: BatchSettings) -> None:
        self._path, self._loaded, self._config = path, loaded, config
        self._arrays = ranks.on_main(self._read)

    def _read(self) -> dict[str, np.ndarray]:
        try:
            with np.load(self._path) as file:
                return dict(file)
        except FileNotFoundError:
            return {}
        except (zipfile.BadZipFile, ValueError, EOFError):
            log.warning("%s is damaged, so the reference's scores are computed again", self._path)
            return {}

    def get(self, key: str, dataset: TextDataset, indices: np.ndarray) -> np.ndarray:
        """[samples, 2], with NaN for those not asked for or skipped. The model must still be as it was loaded."""
        sums = self._arrays.setdefault(key, np.full((len(dataset), 2), np.nan, np.float32))
        # An image may have been replaced under its name.
        scored, now = (
            self._arrays.setdefault(f"{key}-inputs", np.zeros(len(dataset), np.int64)),
            _inputs(dataset, indices),
        )
        sums[indices[scored[indices] != now]], scored[indices] = np.nan, now
        if not (absent := indices[np.isnan(sums[indices, 0])].tolist()):
            return sums
        log.info("scoring %d pair(s) with the model as it was loaded, which is the reference", len(absent))
        written = monotonic()
        try:
            for pairs, own in score_pairs(self._loaded, dataset, absent, self._config, "scoring the reference"):
                found = ranks.gather_by_index(dict(zip((pair.index for pair in pairs), own.tolist(), strict=True)))
                if not np.isfinite([*found.values()]).all():
                    raise on_every_rank(RunError("the loaded model gives scores that are not finite; see --dtype"))
                sums[[*found]] = np.reshape([*found.values()], (-1, 2))
                if monotonic() - written > SECONDS_BETWEEN_WRITES:
                    self._write()
                    written = monotonic()
        finally:
            self._write()
        return sums

    def _write(self) -> None:
        """A full disk is reported by what needs the room. These can be computed again."""
        if ranks.is_main():
            with suppress(OSError), new_file(self._path) as partial, partial.open("wb") as file:
                np.savez(file, **self._arrays)  # type: ignore[arg-type]
