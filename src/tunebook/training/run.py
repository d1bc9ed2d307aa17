"""A training run's folder and bookkeeping. The recipe's trainer drives it."""

import math
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

from tunebook.cache import write_once
from tunebook.console import without_secrets
from tunebook.core.errors import InputError, log, on_every_rank
from tunebook.core.files import write_json, write_text
from tunebook.core.model_files import ARGS_FILE
from tunebook.data.batches import Batches
from tunebook.data.samples import Batch
from tunebook.evaluation.examples import Example
from tunebook.evaluation.result import Evaluation
from tunebook.hardware import ranks
from tunebook.hardware.memory import peak_memory_gib
from tunebook.hardware.peak import peak_tflops
from tunebook.model.parameters import Groups, count_parameters, parameter_table
from tunebook.results import remove_results
from tunebook.settings.common import RunConfig
from tunebook.signals import catching_stop_signals
from tunebook.sources.bases import keep_bases
from tunebook.sources.export_record import export_record, tracked_settings
from tunebook.sources.models import Source
from tunebook.sources.run_files import BASE_KEY, BEFORE_FILES, BEFORE_FOLDER, SCORED_KEY, SPLITS_KEY
from tunebook.sources.stored_settings import ROWS_KEY
from tunebook.training.args import (
    BASE,
    ENDED_KEY,
    GO_ON,
    continued,
    describe_run,
    has_finished,
    left_at_default,
    require_same_input,
)
from tunebook.training.checkpoints.on_exit import finish_saving, save_what_is_left
from tunebook.training.checkpoints.saver import Saver
from tunebook.training.checkpoints.state import Checkpoints
from tunebook.training.folder import claim_folder, logging_to
from tunebook.training.metrics import MetricsLog
from tunebook.training.previous_run import PreviousRun
from tunebook.training.profiler import start_profiler
from tunebook.training.report import Report
from tunebook.training.step import TrainStep
from tunebook.training.trackers import require_trackers, start_trackers
from tunebook.training.uploads.mirror import Mirror
from tunebook.training.utilisation import Utilisation
from tunebook.weights.card import add_scores
from tunebook.weights.exported import is_converted, load_exported_weights

STEPS_TO_CHOOSE_FROM = 5  # and for each evaluation of --patience


def interval_for_choice(config: RunConfig, steps: int, own_interval: int = 0) -> int:
    """Between evaluations, if neither --eval-interval nor the recipe's own gives --export-best a choice. Else 0."""
    has_choice = 0 < config.eval_interval < steps or 0 < own_interval * (1 + (config.patience or 0)) < steps
    return (
        0 if has_choice or not config.export_best else math.ceil(steps / STEPS_TO_CHOOSE_FROM / (config.patience or 1))
    )


@contextmanager
def open_run(config: RunConfig) -> Iterator["Run"]:
    """Claims `config.save` for this job. Every rank must call this, and each method of the run.

    An error or a signal that ends the run saves the last finished step first.
    """
    require_trackers(config.report_to)
    folder = config.path("save")
    with claim_folder(folder) as owner, ExitStack() as cleanup:
        mirror = Mirror(config.train_url, folder, owner=owner) if config.train_url else None
        if not mirror and sum(ranks.gather(owner)) > 1:
            raise InputError(f"not every node sees {folder}. Put --save on a shared file system, or add --train-url")
        cleanup.enter_context(logging_to(folder / "train.log"))
        run = Run(config, owner, mirror, cleanup)
        try:
            yield run
            if run._training:
                run._training.saver.wait_for_disk()
        except Exception as error:
            if run._training:
                save_what_is_left(run._training.saver, run._last_finished_step(), error, folder)
            elif isinstance(error, InputError) and run._may_read_other_rows():
                cause = f"An earlier version of tunebook began {folder}, and may have read its data otherwise"
                error.args = (f"{error}\n{cause}. {GO_ON}",)
            raise
        if run._training:
            finish_saving(run._training.saver, folder)


@dataclass(frozen=True)
class _Description:
    source: Source
    batches: Batches[Any]  # weakly, so that its hold on the cache ends with the trainer
    total_steps: int
    steps_per_evaluation: tuple[int, ...]


@dataclass(frozen=True)
class _Training:
    step: TrainStep
    metrics: MetricsLog
    saver: Saver
    profiler: Any
    utilisation: Utilisation | None
    also_kept: Collection[str]


class Run:
    """In order: `describe`, `start`, per step `log_step` and `save_then_evaluate`, `prepare_export`, and `finish`.

    A recipe whose export rounds or merges weights calls `load_export` before its last evaluation.
    """

    def __init__(self, config: RunConfig, owner: bool, mirror: Mirror | None, cleanup: ExitStack) -> None:
        self.folder = config.path("save")
        self.export_folder = self.folder / "export"
        self.args: dict[str, Any] = {}
        self._config, self._owner, self._mirror, self._cleanup = config, owner, mirror, cleanup
        self._previous = PreviousRun(self.folder, mirror)
        self.pinned_rows = self._previous.pinned_rows  # for `open_training`
        self._logged_step, self._defaults = 0, left_at_default(config)
        self._is_export_prepared = False
        self._holds_export: bool | None = None  # unknown
        self._report = Report(self.folder) if ranks.is_main() else None
        self._description: _Description | None = None
        self._training: _Training | None = None
        self._clock = perf_counter()

    @property
    def _described(self) -> _Description:
        if not self._description:
            raise RuntimeError("call `run.describe` first")
        return self._description

    @property
    def _started(self) -> _Training:
        if not self._training:
            raise RuntimeError("call `run.start` first")
        return self._training

    def require_unstarted(self, what: str, reason: str) -> None:
        """For whatever needs the model as it was loaded, since `start` gives it a checkpoint's weights."""
        if self._training:
            raise RuntimeError(f"`{what}` must come before `run.start`: {reason}")

    def _require_export(self) -> None:
        if not self._is_export_prepared:
            raise RuntimeError("call `run.prepare_export` and write the export first")

    def _may_read_other_rows(self) -> bool:
        return not self._description and self._previous.args is not None and "recipe" not in self._previous.args

    def _last_finished_step(self) -> int | None:
        """None in the middle of an update, and before its line is in the metrics."""
        return self._logged_step if self._started.step.finished == self._logged_step else None

    def with_demo_data(self, write: Callable[[Path], None], training: str, evaluation: str) -> Any:
        """Has `write` fill a folder in the run, and returns the config pointed at these two entries of it."""
        folder = self.folder / "demo-data"
        write_once(folder, write)
        held_out = self._config.eval_data_path or folder / evaluation
        return replace(self._config, data_path=folder / training, eval_data_path=held_out)

    def describe(
        self,
        config: RunConfig,
        source: Source,
        batches: Batches[Any],
        *,
        evaluates: bool,
        identity: Mapping[str, Any] | None = None,
        evaluates_each_epoch: bool = False,
        rows_used: Mapping[str, list[Any]] | None = None,
    ) -> None:
        """Settles what this run is, before any weights load. An earlier run in the folder must be the same one.

        `identity` adds to what may not change on resuming: data, base model, seed, global batch and LoRA's sizes.
        `rows_used` comes from the function of that name, for a recipe whose rows bring their own prompts.
        """
        self.require_unstarted("run.describe", "it decides whether there is a run to resume")
        intervals = config.eval_interval, batches.order.steps_per_epoch * evaluates_each_epoch
        if needed := interval_for_choice(config, batches.total_steps, intervals[1]):
            intervals = needed, 0
            log.info("evaluating every %d step(s), so that --export-best has steps to choose from", needed)
        self._config = config
        self._description = _Description(
            source, weakref.proxy(batches), batches.total_steps, tuple(filter(None, intervals))
        )
        if config.export_best and not evaluates:
            raise InputError("--export-best needs --eval-data-path")
        self.args = describe_run(config, source, batches, identity or {})
        self.args |= {"defaults": self._defaults, ROWS_KEY: dict(rows_used or {})}
        self.args[SPLITS_KEY] = [*self.pinned_rows.validation]
        self._previous.require_same(self.args, source, any_base=config.allow_other_base)
        if (earlier := self._previous.args) and has_finished(earlier, self.args, self._previous.last_step):
            require_same_input(earlier, self.args, config, self._previous.last_step)
        if self._mirror:
            self._mirror.claim(self._cleanup)
            self._previous.download_if_ahead()
        ranks.together(lambda: keep_bases(source, self.folder), self._owner)
        log.info(
            "training on %d samples for %d steps of %d (%.3g epochs), on %d rank(s), into %s",
            batches.order.samples,
            batches.total_steps,
            config.global_batch_size,
            batches.total_steps / batches.order.steps_per_epoch,
            ranks.world_size(),
            self.folder,
        )
        for name, own in self.args["sources"].items():
            log.info("%s: %d samples, %.1f%% of an epoch", name, own["samples"], own["share"])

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
        self.require_unstarted("run.start", "a run starts once")
        steps, counts = self._described.total_steps, count_parameters(step.model, groups)
        log.info("%s", parameter_table(counts))
        checkpoints = Checkpoints(
            self.folder, step, self._base(tuning), owner=self._owner, also_keep=also_keep, mirror=self._mirror
        )
        step.finished = self._logged_step = done = self._resume(checkpoints)
        self._write_records(done, counts)
        metrics, profiler = self._open_metrics(done), None
        if self._config.profiling and ranks.is_main() and done < steps:
            profiler = start_profiler(self.folder / "profile", step.device, steps - done)
            self._cleanup.callback(profiler.stop)
        saver = self._start_saving(checkpoints, metrics, done)
        peaks = ranks.gather(self._config.peak_tflops or peak_tflops(step.device, step.dtype))
        utilisation = Utilisation(step.model, fmean(filter(None, peaks))) if all(peaks) else None
        self._training, self._clock = _Training(step, metrics, saver, profiler, utilisation, also_keep), perf_counter()
        self._end_if_out_of_patience(done)
        return done

    def _end_if_out_of_patience(self, step: int) -> None:
        """The trainer's loop then ends as it would after the last step."""
        if 0 < step < self._described.total_steps and self._started.saver.is_out_of_patience():
            self._described.batches.is_ended, self.args[ENDED_KEY] = True, step
            if self._owner:
                write_json(self.folder / ARGS_FILE, self.args)
            self._started.saver.save(step)
            score, patience = self._config.export_best, self._config.patience
            log.info("training ends at step %d, since %d evaluation(s) have not bettered %s", step, patience, score)

    def _base(self, tuning: Mapping[str, Any] | None) -> dict[str, Any]:
        """What a checkpoint says about the model that it goes on top of."""
        tuning = tuning and {key: without_secrets(value) if key == BASE_KEY else value for key, value in tuning.items()}
        base = {"base": self.args["loaded"], "base_fingerprint": self.args["identity"][BASE], "tuning": tuning}
        return base | ({"base_revision": revision} if (revision := self.args["loaded_revision"]) else {})

    def _resume(self, checkpoints: Checkpoints) -> int:
        done, steps, stop = checkpoints.resume(), self._described.total_steps, self._config.stop_at_step
        if done > steps:
            raise InputError(f"{self.folder} is already at step {done}, past the {steps} asked for")
        if done:
            log.info("resuming after step %d", done)
        if stop and done >= stop:
            log.info("--stop-at-step %d is behind this run, which goes on to its end", stop)
        return done

    def _write_records(self, done: int, counts: Mapping[str, Any]) -> None:
        self.args = continued(self._previous.args, self.args, self._config, done, self.pinned_rows)
        if self._owner:
            self._previous.write_rows_at_start()
            write_json(self.folder / ARGS_FILE, self.args)
            write_json(self.folder / "parameters.json", counts)
            for stale in () if done else BEFORE_FILES:
                (self.folder / stale).unlink(missing_ok=True)

    def _open_metrics(self, done: int) -> MetricsLog:
        tracked = tracked_settings(type(self._config), self.args["settings"])
        trackers = start_trackers(self._config.report_to, self.folder, tracked) if ranks.is_main() else []
        path, eval_set = self.folder / "metrics.jsonl", self.args.get("eval_set", 0)
        metrics = MetricsLog(path, done, self._described.total_steps, trackers, eval_set)
        self._cleanup.callback(metrics.close)
        return metrics

    def _start_saving(self, checkpoints: Checkpoints, metrics: MetricsLog, done: int) -> Saver:
        def before_saving() -> None:
            metrics.sync()
            if self._owner:
                self._previous.write_pinned_rows()

        self._cleanup.enter_context(catching_stop_signals())
        saver = Saver(checkpoints, metrics, self._config, range(done, self._described.total_steps), before_saving)
        self._cleanup.callback(saver.close)
        saver.require_best_checkpoint()
        if done:
            saver.upload()  # An earlier job may have ended before it could.
        return saver

    def log_step(self, batch: Batch[Any], metrics: Mapping[str, Any]) -> None:
        training, seconds = self._started, perf_counter() - self._clock
        speed = {"seconds": seconds, "samples_per_s": batch.samples / seconds, "tokens_per_s": batch.tokens / seconds}
        if training.utilisation:
            speed["mfu"] = training.utilisation.pop(seconds)
        memory = {"peak_memory_gib": peak_memory_gib(training.step.device)}
        packing = {"micro_batches": len(batch.micro_batches), "micro_batch_fill": batch.fill} if batch.fill else {}
        training.metrics.training({"step": batch.step, **metrics, **speed, **packing, **memory})
        self._logged_step = batch.step
        if training.profiler:
            training.profiler.step()
        if self._report:
            self._report.write_if_due()
        self._clock = perf_counter()

    def show_groups(self, step: int, examples: Callable[[], list[Example]]) -> None:
        """Outputs that were drawn for training. `examples` is called when the report is next written."""
        if self._report:
            self._report.groups = step, examples

    def save_then_evaluate(self, step: int, evaluate: Callable[[], Evaluation | None]) -> bool:
        """Does each if it is due, saving first because an evaluation may fail. Returns whether to stop here."""
        if self._evaluation_due(step):
            self._started.saver.save_if_due(step)
            self.evaluate_if_due(step, evaluate)
        return self.save_if_due(step)

    def evaluate_if_due(self, step: int, evaluate: Callable[[], Evaluation | None]) -> None:
        """Before training, it also makes sure that the data gives the score of --export-best."""
        name, history = self._config.export_best, self._started.metrics.evaluations.values()
        is_unseen = name is not None and not any(name in scores for scores in history)
        if not ((is_due := self._evaluation_due(step)) or is_unseen) or not (evaluation := evaluate()):
            return
        if name and name not in evaluation.scores:
            given = ", ".join(filter(self._config.direction_of, evaluation.scores))
            raise on_every_rank(
                InputError(f"--export-best {name}: the evaluated samples give no such score, only {given}")
            )
        if is_due:  # Otherwise the step at which a job happened to stop could become the best.
            self._log_evaluation(step, evaluation)
            self._end_if_out_of_patience(step)

    def _evaluation_due(self, step: int) -> bool:
        if step in self._started.metrics.evaluations:
            return False
        if step == 0:
            return self._config.eval_first
        if step == self._described.total_steps:
            return self._config.export_best is not None  # Otherwise the final evaluation covers it.
        return any(step % interval == 0 for interval in self._described.steps_per_evaluation)

    def _log_evaluation(self, step: int, evaluation: Evaluation) -> None:
        if step == 0 and evaluation.measures and ranks.is_main():
            (self.folder / BEFORE_FOLDER).mkdir(exist_ok=True)
            for name, text in evaluation.texts(self._config).items():
                if f"{BEFORE_FOLDER}/{name}" in BEFORE_FILES:
                    write_text(self.folder / BEFORE_FOLDER / name, text)
        self._started.metrics.evaluation(step, evaluation.scores, evaluation.intervals if ranks.is_main() else None)
        if self._report:
            self._report.show(evaluation, step)
            self._report.write_if_due()
        self._clock = perf_counter()

    def save_if_due(self, step: int) -> bool:
        """Saves a checkpoint if one is due, and returns whether to stop at this step."""
        self._started.saver.save_if_due(step)
        ranks.stop_if_asked()
        self._clock = perf_counter()
        stopping = step == self._config.stop_at_step and step < self._described.total_steps
        if stopping:
            self._started.saver.wait_for_disk()
            self._write_report()
            log.info("stopped at step %d of %d; the same command resumes", step, self._described.total_steps)
        return stopping

    def prepare_export(self) -> dict[str, Any]:
        """After the last step: puts the weights to export into the model, and returns the export's args.json."""
        saver, step = self._started.saver, self._started.step
        if self._logged_step < self._described.total_steps and not self._described.batches.is_ended:
            raise RuntimeError("`run.prepare_export` comes after the last step")
        self._is_export_prepared = True
        saver.wait_for_disk()
        step.warn_of_unreached_weights()
        steps = {"steps_done": self._logged_step, "exported_step": saver.restore_best()}
        return export_record(type(self._config), self.args | steps, self._logged_step)

    def load_export(self) -> None:
        """After the export, which may have rounded or merged the weights: the model takes them as they were written."""
        self._require_export()
        is_shared = not self._mirror or self._mirror.is_shared
        model, changed = self._started.step.model, self._started.also_kept
        self._holds_export = load_exported_weights(model, self.export_folder, changed, is_shared=is_shared)

    def finish(self, evaluation: Evaluation | None) -> None:
        """After the export, with the evaluation of the exported weights."""
        self._require_export()
        if not evaluation:
            log.info("nothing was evaluated: there is no --eval-data-path")
        elif best := self._started.saver.best_step():
            # The steps were ranked alike. A score on more samples, or on rounded weights, must not change the ranking.
            log.info("evaluation of step %d, as exported", best)
            self._started.metrics.exported(best, evaluation.scores)
            if self._report:
                self._report.show(evaluation, best)
        else:
            self._log_evaluation(self._described.total_steps, evaluation)
        if evaluation and ranks.is_main():
            self._record_scores(evaluation)
        self._write_report()
        log.info("exported to %s; the report is %s", self.export_folder, self.folder / "report.html")

    def _record_scores(self, evaluation: Evaluation) -> None:
        if self._holds_export is False:
            remove_results(self.folder)
            log.info(
                "those scores are for a 4-bit base, and the export has none. `eval --load %s` scores it", self.folder
            )
            return
        is_scored = self._holds_export or not is_converted(self.export_folder)
        write_json(self.folder / ARGS_FILE, self.args | {SCORED_KEY: is_scored})
        evaluation.write(self.folder, self._config)
        evaluation.announce(self.folder)
        if is_scored:
            add_scores(self.export_folder, evaluation.scores, evaluation.intervals)

    def _write_report(self) -> None:
        if self._report:
            self._report.write()
