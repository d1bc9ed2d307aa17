"""Random accidents in every phase of a run. Each run must end with the weights of an undisturbed one."""

import os
import random
import resource
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed.checkpoint as dcp

from tests.helpers import Recipe, changed_tensors, steps, write_six_rows
from tests.safety.hooks import before_each, plant, saved_steps
from tests.store import serving_s3
from tunebook.sources import remote
from tunebook.training import evaluation_pass
from tunebook.training.step import TrainStep
from tunebook.training.uploads import bucket
from tunebook.weights import export

EVENTS_PER_JOB = 40
JOBS = {
    "glm4v_moe": (1, ["--max-new-tokens", 4]),
    "glm4v_moe on two ranks": (2, ["--max-new-tokens", 4, "--lora-rank", 2]),
    "deepseek_ocr2": (1, ["--max-new-tokens", 4, "--lora-rank", 2]),
    "luke_squad": (1, ["--dropout", 0.1]),
    "vision_petl": (1, ["--method", "lora", "--export-best", "loss"]),
}
# Where each phase begins, and how many times it may begin before the event.
PHASES = {
    "training": (TrainStep, "__call__", 3),
    "saving": (dcp, "save", 2),
    "evaluating": (evaluation_pass, "holding_weights", 1),
    "exporting": (export, "export_folder", 1),
    "uploading": (remote.Remote, "upload", 12),
}
KINDS = ("SIGKILL", "SIGTERM", "SIGINT", "full disk", "outage")
LOCAL = ("notes.txt", "export/README.md", "export/.git/HEAD", "checkpoints/best/model", "checkpoints/step-2/notes")
IN_BUCKET = ("theirs.txt", "export/README.md", "checkpoints/best/checkpoint.json", "checkpoints/step-2/theirs")


@dataclass
class Event:
    kind: str
    phase: str
    turn: int
    delay: float
    rank: int
    flags: Path  # a folder in which it leaves an empty file named after its kind

    def happen(self):
        (self.flags / self.kind).touch()
        if self.kind == "full disk":  # No file may grow, and the output is one.
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        elif self.kind != "outage":
            os.kill(os.getpid(), getattr(signal, self.kind))


@contextmanager
def with_event(event):
    turns = Counter()

    def count():
        turns[event.phase] += 1
        if turns[event.phase] == event.turn:
            (timer := threading.Timer(event.delay, event.happen)).daemon = True
            timer.start()

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(remote, "SECONDS_BEFORE_RETRY", (0.01,)))
        stack.enter_context(mock.patch.object(bucket, "SECONDS_BETWEEN_RENEWALS", 0.3))
        if event and event.rank == int(os.environ["RANK"]):
            stack.enter_context(before_each(*PHASES[event.phase][:2], count))
        yield


def attempt(recipe, count, line, log, event=None):
    """Returns the first rank's status. Like torchrun, it ends the other ranks when one has been killed."""
    log.write_text("")
    processes, deadline = recipe.start_ranks(count, [line], log, partial(with_event, event)), time.monotonic() + 240
    while any(process.is_alive() for process in processes):
        assert time.monotonic() < deadline, (event, log.read_text())
        for process in processes * any((process.exitcode or 0) < 0 for process in processes):
            process.kill()
        time.sleep(0.02)
    return processes[0].exitcode


@pytest.mark.parametrize("name", JOBS)
def test_every_run_ends_with_the_undisturbed_weights(name, tmp_path, monkeypatch):
    recipe, (count, own), log = Recipe(name.split()[0]), JOBS[name], tmp_path / "log"
    draw, data = random.Random(f"{name} {os.environ.get('SOAK_SEED', 0)}"), write_six_rows(tmp_path)[recipe.name]
    job = ["--load", "tiny", "--data-path", data, "--eval-data-path", data, "--train-iters", 10, "--lr", 3e-3, *own]
    job += ["--global-batch-size", 2, "--save-interval", 2, "--eval-interval", 3, "--keep-checkpoints", 1]
    whole, flags = tmp_path / "whole", tmp_path / "flags"
    assert attempt(recipe, count, [*job, "--save", whole], log) == 0
    happened, runs = [], 0

    with serving_s3(monkeypatch, tmp_path) as store:
        store.is_out = (flags / "outage").exists
        while len(happened) < EVENTS_PER_JOB:
            runs += 1
            run, url = tmp_path / f"run-{runs}", f"s3://{store.bucket}/{runs}"
            line = [*job, "--save", run, "--train-url", url]
            assert attempt(recipe, count, [*line, "--stop-at-step", 1], log) == 0
            intact = plant(run, *LOCAL)
            for file in IN_BUCKET:
                store.files.pipe_file(f"{url}/{file}", b"theirs")

            for _ in range(min(5, EVENTS_PER_JOB - len(happened))):
                finished = saved_steps(run)[-1:] == [10]
                phase = draw.choice([*PHASES][2 * finished :])
                turn, delay = draw.randint(1, PHASES[phase][2]), draw.choice([0, 0.005, 0.05]) * draw.random()
                event = Event(draw.choice(KINDS), phase, turn, delay, draw.randrange(count), flags)
                flags.mkdir()
                status, printed = attempt(recipe, count, line, log, event), log.read_text()
                happened += [event] * (flags / event.kind).exists()
                shutil.rmtree(flags)
                assert intact() and "damaged" not in printed, (event, printed)
                assert "Traceback" not in printed or (count > 1 and event.kind == "SIGKILL"), (event, printed)
                if "after saving step" in printed:
                    assert status > 128 and saved_steps(run)[-1] == len(steps(run)), (event, printed)
                    assert store.files.exists(f"{url}/checkpoints/step-{len(steps(run))}/checkpoint.json")
                if draw.random() < 0.15:  # The job moves to a new machine.
                    shutil.rmtree(run)
                    intact = plant(run)

            assert attempt(recipe, count, line, log) == 0, (happened[-5:], log.read_text())
            store.files.get(f"{url}/export", str(tmp_path / f"uploaded-{runs}"), recursive=True)
            for result in (run / "export", tmp_path / f"uploaded-{runs}"):
                assert not changed_tensors(result, whole / "export"), happened[-5:]
            assert steps(run) == steps(whole) and (run / "eval.json").read_text() == (whole / "eval.json").read_text()
            assert intact() and all(store.files.cat_file(f"{url}/{file}") == b"theirs" for file in IN_BUCKET)
    print(f"{name}: {len(happened)} events in {runs} runs")
    print(Counter(event.kind for event in happened), Counter(event.phase for event in happened))
