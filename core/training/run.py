"""A training run's folder and bookkeeping. The recipe's trainer drives it."""

import dataclasses
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from tunebook.core.config import RunConfig
from tunebook.core.console import log
from tunebook.core.data.batches import Batch, Batches
from tunebook.core.errors import InputError, Terminated
from tunebook.core.files import write_json, write_once
from tunebook.core.hardware import ranks
from tunebook.core.hardware.device import peak_memory_gib
from tunebook.core.model.parameters import Groups, count_parameters, parameter_table
from tunebook.core.report.page import write_report
from tunebook.core.storage.mirror import Mirror
from tunebook.core.storage.remote import StorageError
from tunebook.core.training.args import compare_with_earlier_run, describe_run
from tunebook.core.training.checkpoints import Checkpoints
from tunebook.core.training.evaluation import Evaluation
from tunebook.core.training.folder import claim_folder, logging_to
from tunebook.core.training.metrics import MetricsLog
from tunebook.core.training.profiler import start_profiler
from tunebook.core.training.step import TrainStep
from tunebook.core.training.trackers import require_trackers, start_trackers
from tunebook.core.weights.checksums import find_damage
from tunebook.core.weights.source import ARGS_FILE, Source


@contextmanager
def open_run(config: RunConfig) -> Iterator["Run"]:
    """Claims `config.save` for this job. Every rank must call this, and each method of the run."""
    require_trackers(config.report_to)
    folder = config.path("save")
    with claim_folder(folder) as owner, ExitStack() as cleanup:
        mirror = Mirror(config.train_url, folder, owner=owner) if config.train_url else None
        if mirror:
            mirror.download_run()
        elif sum(ranks.gather(owner)) > 1:
            raise InputError(f"not every node sees {folder}. Put --save on a shared file system, or add --train-url")
        cleanup.enter_context(logging_to(folder / "train.log"))
        yield Run(config, owner, mirror, cleanup)
        if mirror:
            try:
                mirror.upload_checkpoints()
            except StorageError as error:
                raise StorageError(f"{error}. Everything is still in {folder}; the same command tries again") from None


class Run:
    """In order: `describe`, `start`, then per step `log_step` and `save_if_due`, then `choose_weights` and `finish`."""

    def __init__(self, config: RunConfig, owner: bool, mirror: Mirror | None, cleanup: ExitStack) -> None:
        self.folder = config.path("save")
        self.export_folder = self.folder / "export"
        self.args: dict[str, Any] = {}
        self._config, self._owner, self._mirror, self._cleanup = config, owner, mirror, cleanup
        self._terminating = False
        self._profiler: Any = None

    def with_demo_data(self, write: Callable[[Path], None], training: str, evaluation: str) -> Any:
        """Has `write` fill a folder in the run, and returns the config pointed at these two entries of it."""
        folder = self.folder / "demo-data"
        write_once(folder, write)
        held_out = self._config.eval_data_path or folder / evaluation
        return dataclasses.replace(self._config, data_path=folder / training, eval_data_path=held_out)

    def describe(
        self,
        config: RunConfig,
        source: Source,
        batches: Batches[Any],
        *,
        evaluates: bool,
        identity: Mapping[str, Any] | None = None,
    ) -> None:
        """Settles what this run is, before any weights load. An earlier run in the folder must be the same one.

        `identity` adds to what may not change on resuming: the data, the base model, the seed and the global batch.
        """
        self._config, self._source, self._total_steps = config, source, batches.total_steps
        if config.export_best and not evaluates:
            raise InputError("--export-best needs --eval-data-path")
        self.args = describe_run(config, source, batches, identity or {})
        ranks.on_main(lambda: compare_with_earlier_run(self.folder, self.args))
        log.info(
            "training on %d samples for %d steps of %d (%.3g epochs), on %d rank(s), into %s",
            len(batches.dataset),
            batches.total_steps,
            config.global_batch_size,
            batches.total_steps / batches.order.steps_per_epoch,
            ranks.world_size(),
            self.folder,
        )

    def start(
        self,
        step: TrainStep,
        groups: Groups,
        tuning: Mapping[str, Any] | None = None,
        also_keep: Collection[str] = (),
    ) -> int:
        """Shows what trains, resumes if there is a checkpoint, and returns the number of steps done.

        `tuning` says how to rebuild added layers; `also_keep` names frozen weights that the base model lacks.
        """
        self._step = step
        description = {"base": self._source.name, "tuning": tuning}
        self._checkpoints = Checkpoints(self.folder, step, description, owner=self._owner, also_keep=also_keep)
        counts = count_parameters(step.model, groups)
        log.info("%s", parameter_table(counts))

        done = self._checkpoints.resume()
        if done > self._total_steps:
            raise InputError(f"{self.folder} is already at step {done}, past the {self._total_steps} asked for")
        if done:
            log.info("resuming after step %d", done)
        if done and done >= (self._config.stop_at_step or done + 1):
            log.info("--stop-at-step %d is behind this run, which goes on to its end", self._config.stop_at_step)

        trackers = []
        if self._owner:
            write_json(self.folder / ARGS_FILE, self.args)
            write_json(self.folder / "parameters.json", counts)
        if ranks.is_main():
            trackers = start_trackers(self._config.report_to, self.folder, self.args["settings"])
        self._metrics = MetricsLog(self.folder / "metrics.jsonl", done, self._total_steps, trackers)
        self._cleanup.callback(self._metrics.close)
        if self._config.profiling and ranks.is_main() and done < self._total_steps:
            self._profiler = start_profiler(self.folder / "profile", step.device, self._total_steps - done)
            self._cleanup.callback(self._profiler.stop)
        if threading.current_thread() is threading.main_thread():
            self._cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, self._on_sigterm))
        self._clock = perf_counter()
        return done

    def _on_sigterm(self, _number: int, _frame: object) -> None:
        self._terminating = True

    def log_step(self, batch: Batch[Any], metrics: Mapping[str, Any]) -> None:
        seconds = perf_counter() - self._clock
        speed = {"seconds": seconds, "samples_per_s": batch.samples / seconds, "tokens_per_s": batch.tokens / seconds}
        memory = {"peak_memory_gib": peak_memory_gib(self._step.device)}
        self._metrics.training({"step": batch.step, **metrics, **speed, **memory})
        if self._profiler:
            self._profiler.step()
        self._clock = perf_counter()

    def evaluation_due(self, step: int, also: bool = False) -> bool:
        """For step 0 and each trained step. `also` adds a recipe's own occasion, such as the end of an epoch."""
        config = self._config
        if step in self._metrics.evaluations:
            return False
        if step == 0:
            return config.eval_first
        if step == self._total_steps:
            return config.export_best is not None  # Otherwise the final evaluation covers it.
        return also or (config.eval_interval > 0 and step % config.eval_interval == 0)

    def log_evaluation(self, step: int, evaluation: Evaluation) -> None:
        self._metrics.evaluation(step, evaluation.scores)
        self._clock = perf_counter()

    def save_if_due(self, step: int) -> bool:
        """Saves a checkpoint if one is due, and returns whether to stop at this step."""
        config = self._config
        terminating = bool(ranks.sum_over_ranks(torch.tensor(int(self._terminating))))
        stopping = step == config.stop_at_step and step < self._total_steps
        periodic = config.save_interval > 0 and step % config.save_interval == 0
        if terminating or stopping or periodic or step in (self._total_steps, self._best_step()):
            self._metrics.sync()
            self._checkpoints.save(step)
            self._checkpoints.prune(config.keep_checkpoints, also=[self._best_step()])
            log.info("saved %s", self._checkpoints.folder(step))
            # The end of the run uploads too.
            if self._mirror and (terminating or not (stopping or step == self._total_steps)):
                self._upload(self._mirror, last_chance=terminating)
            self._clock = perf_counter()
        if terminating:
            raise Terminated(f"stopped by SIGTERM after saving step {step}; the same command resumes")
        if stopping:
            self._write_report(None)
            log.info("stopped at step %d of %d; the same command resumes", step, self._total_steps)
        return stopping

    def _upload(self, mirror: Mirror, *, last_chance: bool) -> None:
        try:
            mirror.upload_checkpoints()
        except StorageError as error:
            if last_chance:
                raise StorageError(
                    f"stopped by SIGTERM, and {error}. The checkpoint is only in {self.folder}"
                ) from None
            log.warning("%s. Training goes on, and the next checkpoint tries again", error)

    def _best_step(self) -> int:
        """The first trained step with the best --export-best score, or 0."""
        name = self._config.export_best
        if name is None:
            return 0
        sign = 1 if self._config.SCORES[name] == "min" else -1
        history = [(step, scores.get(name)) for step, scores in self._metrics.evaluations.items() if step > 0]
        return min(((sign * value, step) for step, value in history if value is not None), default=(0, 0))[1]

    def choose_weights(self) -> dict[str, Any]:
        """After the last step: puts the weights to export into the model, and returns the export's args.json."""
        # The last checkpoint is safe, so from here SIGTERM may simply end the process.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._step.warn_of_unreached_weights()
        self._exported_step = self._best_step() or self._total_steps
        if self._exported_step != self._total_steps:
            best = self._checkpoints.folder(self._exported_step)
            if self._mirror and sum(ranks.gather(self._owner)) > 1:
                self._mirror.download_run()  # Each node has only its own ranks' part.
            if damage := find_damage(best):
                raise InputError(f"the best checkpoint, {best}, is gone or damaged ({damage}). Drop --export-best")
            log.info("step %d has the best %s", self._exported_step, self._config.export_best)
            self._checkpoints.load_weights(self._exported_step)
        return self.args | {"steps_done": self._total_steps, "exported_step": self._exported_step}

    def finish(self, evaluation: Evaluation | None) -> None:
        """After the export, with the evaluation of the exported weights."""
        if evaluation:
            self._metrics.evaluation(self._exported_step, evaluation.scores)
            evaluation.write(self.folder)
            evaluation.announce(self.folder)
        else:
            log.info("nothing was evaluated: there is no --eval-data-path")
        self._write_report(evaluation)
        log.info("exported to %s; the report is %s", self.export_folder, self.folder / "report.html")

    def _write_report(self, evaluation: Evaluation | None) -> None:
        shown = evaluation or Evaluation({}, [])
        if ranks.is_main():
            write_report(self.folder, shown.worst, shown.confusion)
