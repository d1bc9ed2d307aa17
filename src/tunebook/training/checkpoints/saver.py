"""When a run saves, and which checkpoints it keeps and uploads. Writing and uploading go on behind training."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from time import monotonic

from tunebook.core.errors import InputError, RunError, log, on_every_rank
from tunebook.hardware import ranks
from tunebook.hardware.stalls import expecting_progress
from tunebook.settings.common import SavingSettings
from tunebook.sources.remote import StorageError
from tunebook.training.checkpoints.clock import SaveClock
from tunebook.training.checkpoints.folders import Retention
from tunebook.training.checkpoints.state import Checkpoints, Snapshot
from tunebook.training.metrics import MetricsLog


class Saver:
    """Every rank must call each method. `before_saving` writes what has to survive with a checkpoint."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        metrics: MetricsLog,
        settings: SavingSettings,
        steps: range,
        before_saving: Callable[[], None],
    ) -> None:
        self._checkpoints, self._metrics, self._settings = checkpoints, metrics, settings
        self._total_steps, self._before_saving = steps.stop, before_saving
        self.saved_step = self._begun_step = steps.start
        self._mirror, self._is_async = checkpoints.mirror, settings.saves_in_background(checkpoints.device.type)
        self._writer = ranks.background_thread()
        self._uploader = ranks.background_thread() if self._mirror else None
        self._writing: Future[None] | None = None
        self._uploading: Future[RunError | None] | None = None
        self._pruning = threading.Lock()
        self._best, self._prunes = self.best_step(), True
        self._clock, self._by_clock = SaveClock(checkpoints.bytes_per_rank()), checkpoints.steps_by_clock()
        self._failure: Exception | None = None
        self._being_uploaded: list[int] = []
        self._requested = object()

    def save_if_due(self, step: int) -> None:
        """It may be asked again about a step, whose evaluation may have made it the best."""
        settings = self._settings
        if self._writing and self._writing.done():
            self._writing.result()
        is_last = step in (self._total_steps, settings.stop_at_step)
        if is_last or step == self.best_step() or (settings.save_interval and step % settings.save_interval == 0):
            self.save(step)
        elif settings.save_interval and step != self._begun_step:
            is_idle = not self._writing or self._writing.done()
            if ranks.gather(is_idle and self._clock.is_due())[0]:
                self._by_clock.add(step)
                self.save(step)

    def save(self, step: int, *, prunes: bool = True) -> None:
        """Waits for the checkpoint before it, and with --save-mode sync for this one."""
        self._prunes = prunes
        with expecting_progress(False):
            if step != self._begun_step:
                self.wait_for_disk()
            start = monotonic()
            ranks.together(self._before_saving)
            snapshot = None
            if step != self._begun_step:
                snapshot = self._checkpoints.snapshot(step, to_host=self._is_async, by_clock=step in self._by_clock)
                self._begun_step = step
            work = partial(self._write, snapshot, self.best_step(), self._writing, monotonic() - start)
            if self._is_async:
                self._writing = self._writer.submit(work)
            else:
                work()

    def _write(self, snapshot: Snapshot | None, best: int, earlier: Future[None] | None, waited: float) -> None:
        """`waited` is how long training has stood still for the snapshot."""
        if earlier:
            earlier.result()
        if snapshot:
            start = monotonic()
            try:
                self._checkpoints.write(snapshot)
            except RunError as error:
                self._failure = error
                raise
            # On a CPU, a thread that writes takes its time from training too.
            is_free = self._is_async and self._checkpoints.device.type != "cpu"
            self._clock.saved(waited if is_free else waited + monotonic() - start)
            self.saved_step = snapshot.step
            log.info("saved %s", self._checkpoints.folder(snapshot.step))
        self._best = best
        ranks.together(self._prune)
        self.upload()

    def _prune(self) -> None:
        with self._pruning:
            self._checkpoints.prune(self._retention(self._best, *self._being_uploaded))

    def _retention(self, *also: int) -> Retention:
        return Retention(self._settings.keep_checkpoints, {*self._by_clock}, also) if self._prunes else Retention()

    def upload(self) -> None:
        """Whatever is not there yet."""
        if self._uploader:
            self._requested = request = object()
            self._uploading = self._uploader.submit(self._upload, request)

    def _upload(self, request: object) -> RunError | None:
        """Over a slow link, a checkpoint that is pruned before its turn never goes up."""
        assert self._mirror
        if not any(ranks.gather(request is self._requested)):  # A later one is waiting.
            return None
        with self._pruning:
            best = self._best
            self._being_uploaded = self._checkpoints.local_steps() * self._checkpoints.owner
        best = ranks.gather(best)[0]  # All ranks must upload in one order.
        everywhere = set.intersection(*map(set, ranks.together(lambda: self._being_uploaded, self._checkpoints.owner)))
        try:
            self._mirror.upload_records()
            # The best goes first: a job that resumes from a later one alone could not export it.
            for step in sorted(everywhere, key=lambda step: (step != best, -step)):
                self._mirror.upload(step)
            self._mirror.prune(self._retention(self._best))
        except RunError as error:
            log.warning("the upload failed: %s. The next checkpoint, or the end of the run, tries again", error)
            return error
        finally:
            self._being_uploaded = []
            self._prune()
        return None

    def failed_with(self, error: Exception) -> bool:
        return error is self._failure

    def wait_for_disk(self) -> None:
        with expecting_progress(False):
            if self._writing:
                self._writing.result()

    def wait_for_upload(self, *, again: bool) -> None:
        """After `wait_for_disk`. One rank may call this alone, unless it is to try `again`."""
        with expecting_progress(False):
            if again:
                self.upload()
            if self._uploading and (error := self._uploading.result()):
                raise StorageError(f"the upload failed: {error}")

    def close(self) -> None:
        with expecting_progress(False):
            for thread in filter(None, (self._writer, self._uploader)):
                thread.shutdown()

    def best_step(self) -> int:
        """The first trained step with the best --export-best score, or 0."""
        name = self._settings.export_best
        if name is None:
            return 0
        sign = 1 if self._settings.direction_of(name) == "min" else -1
        history = [(step, scores.get(name)) for step, scores in self._metrics.evaluations.items() if step > 0]
        ranked = [(sign * value, step) for step, value in history if value is not None and math.isfinite(value)]
        return min(ranked, default=(0, 0))[1]

    def is_out_of_patience(self) -> bool:
        best, patience = self.best_step(), self._settings.patience
        return bool(patience and sum(step > best for step in self._metrics.evaluations) >= patience)

    def require_best_checkpoint(self) -> None:
        """Before training: --export-best may have been added after that step's checkpoint was pruned."""
        if not (best := self.best_step()):
            return
        local = [step for steps in ranks.gather(self._checkpoints.local_steps()) for step in steps]
        if best not in local and best not in (self._mirror.steps() if self._mirror else ()):
            raise InputError(
                f"step {best} has the best {self._settings.export_best} so far, but its checkpoint is gone. "
                "Drop --export-best, or train again with it under a new --save"
            )

    def restore_best(self) -> int:
        """Puts the best step's weights into the model, unless that is the last step. Returns the step."""
        if self._settings.export_best and not self.best_step():
            message = f"no step has a finite {self._settings.export_best}. Drop --export-best to export the last one"
            raise on_every_rank(RunError(message))
        step = self.best_step() or self._total_steps
        if step != self._total_steps:
            if self._mirror and not self._mirror.is_shared:
                self.wait_for_upload(again=True)  # Each node has only its own ranks' part.
            if damage := self._checkpoints.fetch(step):
                folder = self._checkpoints.folder(step)
                raise InputError(f"the best checkpoint, {folder}, is gone or damaged ({damage}). Drop --export-best")
            log.info("step %d has the best %s", step, self._settings.export_best)
            self._checkpoints.load_weights(step)
        return step
