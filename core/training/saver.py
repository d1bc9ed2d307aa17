"""When a run saves, which checkpoints it keeps and uploads, and how SIGTERM ends it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tunebook.core.console import log
from tunebook.core.errors import InputError, Terminated
from tunebook.core.hardware import ranks
from tunebook.core.settings import SavingSettings
from tunebook.core.sources.remote import StorageError
from tunebook.core.training.checkpoints import Checkpoints
from tunebook.core.training.metrics import MetricsLog
from tunebook.core.training.mirror import Mirror
from tunebook.core.weights.checksums import find_damage


class Saver:
    """Every rank must call each method."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        metrics: MetricsLog,
        mirror: Mirror | None,
        settings: SavingSettings,
        total_steps: int,
    ) -> None:
        self._checkpoints, self._metrics, self._mirror = checkpoints, metrics, mirror
        self._settings, self._total_steps = settings, total_steps
        self._saved_step = 0
        self._terminating = False

    @contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        """Inside, SIGTERM waits for the next `save_if_due`."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, self._on_sigterm)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)

    def _on_sigterm(self, _number: int, _frame: object) -> None:
        self._terminating = True

    def save_if_due(self, step: int) -> None:
        """It may be asked again about a step, whose evaluation may have made it the best."""
        settings, best = self._settings, self.best_step()
        terminating = bool(ranks.sum_over_ranks(torch.tensor(int(self._terminating))))
        is_last = step in (self._total_steps, settings.stop_at_step)
        is_periodic = settings.save_interval > 0 and step % settings.save_interval == 0
        if not (terminating or is_last or is_periodic or step == best):
            return
        self._metrics.sync()
        if step != self._saved_step:
            self._checkpoints.save(step)
            self._saved_step = step
            log.info("saved %s", self._checkpoints.folder(step))
        self._checkpoints.prune(settings.keep_checkpoints, also=[best])
        if self._mirror and (terminating or not is_last):  # The end of the run uploads too.
            self._upload(self._mirror, last_chance=terminating)
        if terminating:
            raise Terminated(f"stopped by SIGTERM after saving step {step}; the same command resumes")

    def _upload(self, mirror: Mirror, *, last_chance: bool) -> None:
        try:
            mirror.upload_checkpoints()
        except StorageError as error:
            if last_chance:
                place = self._settings.save
                raise StorageError(f"stopped by SIGTERM, and {error}. The checkpoint is only in {place}") from None
            log.warning("%s. Training goes on, and the next checkpoint tries again", error)

    def best_step(self) -> int:
        """The first trained step with the best --export-best score, or 0."""
        name = self._settings.export_best
        if name is None:
            return 0
        sign = 1 if self._settings.SCORES[name] == "min" else -1
        history = [(step, scores.get(name)) for step, scores in self._metrics.evaluations.items() if step > 0]
        return min(((sign * value, step) for step, value in history if value is not None), default=(0, 0))[1]

    def restore_best(self) -> int:
        """Puts the best step's weights into the model, unless that is the last step. Returns the step."""
        step = self.best_step() or self._total_steps
        if step != self._total_steps:
            folder = self._checkpoints.folder(step)
            if self._mirror and sum(ranks.gather(self._checkpoints.owner)) > 1:
                self._mirror.download_run()  # Each node has only its own ranks' part.
            if damage := find_damage(folder):
                raise InputError(f"the best checkpoint, {folder}, is gone or damaged ({damage}). Drop --export-best")
            log.info("step %d has the best %s", step, self._settings.export_best)
            self._checkpoints.load_weights(step)
        return step
