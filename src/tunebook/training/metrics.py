"""metrics.jsonl, the console's progress and the trackers. Only rank 0 writes."""

import json
import math
import os
import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from time import monotonic
from typing import Any

from tunebook.console import progress_bar
from tunebook.core.errors import log
from tunebook.core.files import flush_to_disk, json_line, write_json_lines
from tunebook.evaluation.formatting import Intervals, format_number, format_scores
from tunebook.hardware import ranks
from tunebook.results import INTERVALS_KEY

EVAL_PREFIX = "eval/"
SECONDS_BETWEEN_LINES = 5
COLUMNS = 120
SHOWN_FIRST = ("reward", "equal_groups", "loss", "margin", "lr", "grad_norm", "samples_per_s", "peak_memory_gib")

Line = dict[str, Any]


def read_metrics(path: Path) -> list[Line]:
    """The complete lines: a kill may have cut the last one."""
    text = path.read_text(encoding="utf-8") if path.is_file() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def scores_in(line: Line) -> dict[str, Any]:
    return {name.removeprefix(EVAL_PREFIX): value for name, value in line.items() if name.startswith(EVAL_PREFIX)}


def _step_line(line: Line, total_steps: int, seconds_left: float) -> str:
    """With as many of the numbers as fit. metrics.jsonl has them all."""
    text, end = f"step {line['step']}/{total_steps}", f"  eta {timedelta(seconds=round(seconds_left))}"
    for name in (name for name in dict.fromkeys([*SHOWN_FIRST, *line]) if name in line and name != "step"):
        if len(longer := f"{text}  {name} {format_number(line[name])}") + len(end) > COLUMNS:
            break
        text = longer
    return text + end


def _step_of(line: bytes) -> float:
    """A line that a crash has garbled counts as later than any checkpoint."""
    try:
        return float(json.loads(line)["step"])
    except ValueError:
        return math.inf


class MetricsLog:
    """Continues after `steps_done`, forgetting later lines: those steps are about to be trained again.

    `eval_set` numbers the data and settings that scores are for. Lines name it unless it is the run's first.
    """

    def __init__(self, path: Path, steps_done: int, total_steps: int, trackers: list[Any], eval_set: int = 0) -> None:
        self._path, self._trackers, self._eval_set = path, trackers, eval_set
        self._first_step, self._tracked_step, self._total_steps = steps_done, steps_done, total_steps
        self._started, self._last_line = monotonic(), -float("inf")
        # This set's scores by step, the same on every rank.
        self.evaluations: dict[int, dict[str, Any]] = ranks.on_main(lambda: self._rewind(steps_done))
        self._bar = progress_bar()
        self._task = self._bar.add_task("training", total=total_steps, completed=steps_done)

    def _rewind(self, steps_done: int) -> dict[int, dict[str, Any]]:
        """Parses only the lines that go and the evaluations, so that a long run resumes as fast as a short one."""
        self._path.touch()
        data = self._path.read_bytes() if steps_done else b""

        def line_at(position: int) -> Line:
            return dict(json.loads(data[data.rfind(b"\n", 0, position) + 1 : data.index(b"\n", position)]))

        end = data.rfind(b"\n") + 1
        while end and _step_of(data[data.rfind(b"\n", 0, end - 1) + 1 : end]) > steps_done:
            end = data.rfind(b"\n", 0, end - 1) + 1
        os.truncate(self._path, end)
        lines = (line_at(found.start()) for found in re.finditer(f'"{EVAL_PREFIX}'.encode(), data[:end]))
        found = {(line["step"], line.get("eval_set", 0)): scores_in(line) for line in lines}
        own = {step: scores for (step, eval_set), scores in found.items() if eval_set == self._eval_set}
        if len(own) < len(found):
            log.warning("some earlier scores are for other evaluation data or settings, and --export-best ignores them")
        return own

    def training(self, line: Line) -> None:
        self._append(line)
        if (step := line["step"]) == self._first_step + 1:  # A long evaluation before it will not come again.
            self._started = monotonic() - line.get("seconds", 0)
        self._bar.start()
        self._bar.update(self._task, completed=step, description=f"loss {line['loss']:.4f}")
        if monotonic() - self._last_line > SECONDS_BETWEEN_LINES or step == self._total_steps:
            self._last_line = monotonic()
            seconds_left = (monotonic() - self._started) / (step - self._first_step) * (self._total_steps - step)
            log.info("%s", _step_line(line, self._total_steps, seconds_left), extra={"shown_by_bar": True})
        if step == self._total_steps:
            self._bar.stop()

    def evaluation(self, step: int, scores: Mapping[str, Any], intervals: Intervals | None = None) -> None:
        log.info("evaluation at step %d: %s", step, format_scores(scores, intervals))
        if step in self.evaluations and ranks.is_main():
            earlier = read_metrics(self._path)
            write_json_lines(self._path, [line for line in earlier if not self._is_evaluation(line, step)])
        self.evaluations[step] = dict(scores)
        line = {"step": step} | {EVAL_PREFIX + name: value for name, value in scores.items()}
        self._append(line | ({"eval_set": self._eval_set} if self._eval_set else {}), intervals)

    def _is_evaluation(self, line: Line, step: int) -> bool:
        return bool(scores_in(line)) and (line["step"], line.get("eval_set", 0)) == (step, self._eval_set)

    def exported(self, step: int, scores: Mapping[str, Any]) -> None:
        """For the trackers, at the last step: W&B drops whatever comes for an earlier one."""
        for tracker in self._trackers:
            tracker.log(
                {f"final/{name}": value for name, value in {**scores, "step": step}.items()}, step=self._total_steps
            )

    def _append(self, line: Line, intervals: Intervals | None = None) -> None:
        if ranks.is_main():
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json_line(line | ({INTERVALS_KEY: intervals} if intervals else {})))
        self._tracked_step = max(self._tracked_step, line["step"])
        for tracker in self._trackers if line["step"] == self._tracked_step else ():
            tracker.log({name: value for name, value in line.items() if name != "step"}, step=line["step"])

    def sync(self) -> None:
        """Before a checkpoint: its steps' lines must survive whatever it survives."""
        if ranks.is_main():
            flush_to_disk(self._path)

    def close(self) -> None:
        self._bar.stop()
        for tracker in self._trackers:
            tracker.finish()
