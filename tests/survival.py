"""Proofs that every recipe must pass. A recipe's test module subclasses `Survival` and supplies the fixtures."""

import importlib
import os
import random
import shutil
import signal
import time
from glob import glob

import psutil
import pytest
import torch

from tests.helpers import assert_same_training, changed_tensors, command_line, predictions, read_json, steps


def run_quietly(name, argv):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    torch.set_num_threads(1)
    raise SystemExit(importlib.import_module(f"tunebook.recipes.{name}.__main__").main(argv))


def start(recipe, *arguments):
    return recipe.fork(run_quietly, recipe.name, command_line(arguments))


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while process.is_alive() and not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def saved_step(run):
    return max((int(path.name.partition("-")[2]) for path in run.glob("checkpoints/step-*")), default=0)


class Survival:
    """Fixtures: `recipe`; `noisy_job`, with dropout or augmentation; `exact_job`, with neither, for four ranks."""

    @pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.scale)])
    def test_kills_at_any_moment_end_in_the_same_weights(self, recipe, noisy_job, tmp_path, kills):
        flags = [
            *noisy_job,
            "--train-iters",
            4 * kills + 15,
            "--save-interval",
            1,
            "--keep-checkpoints",
            1,
            "--num-workers",
            1,
        ]
        whole, run, generator, torn = tmp_path / "whole", tmp_path / "run", random.Random(kills), 0

        for number in range(kills):
            before, process = saved_step(run), start(recipe, flags, "--save", run)
            wait_until(lambda before=before: saved_step(run) > before, process)
            workers = psutil.Process(process.pid).children()
            if number % 2:
                # Anywhere in the next step, whose length the one before it tells.
                first, started = saved_step(run), time.monotonic()
                wait_until(lambda first=first: saved_step(run) > first, process)
                time.sleep(generator.random() * (time.monotonic() - started))
            else:
                # Unlike Path.glob, this bears a folder that goes while it is being listed.
                wait_until(lambda: glob("checkpoints/.step-*.partial/*.distcp", root_dir=run), process)  # noqa: PTH207
            process.kill()
            for worker in workers:
                worker.kill()
            process.join()
            assert process.exitcode == -signal.SIGKILL and saved_step(run) >= before
            torn += any(run.glob("checkpoints/.*.partial"))

        for folder in (run, whole):
            process = start(recipe, flags, "--save", folder)
            process.join()
            assert process.exitcode == 0
        assert torn and "damaged" not in (run / "train.log").read_text()
        assert steps(run) == steps(whole) and not changed_tensors(run / "export", whole / "export")

    def test_sigterm_to_every_process_saves_and_exits(self, recipe, noisy_job, tmp_path):
        run = tmp_path / "run"
        process = start(
            recipe, noisy_job, "--train-iters", 10_000, "--save-interval", 3, "--num-workers", 1, "--save", run
        )
        wait_until(lambda: saved_step(run), process)
        for member in (*psutil.Process(process.pid).children(), process):
            member.terminate()
        process.join(60)
        assert process.exitcode == 143 and saved_step(run) == len(steps(run))

    @pytest.mark.scale
    @pytest.mark.parametrize("count", [1, 2])
    def test_a_copy_of_the_folder_runs_its_own_code(self, recipe, exact_job, tmp_path, count):
        copy = shutil.copytree(recipe.script.parent, tmp_path / "mine")
        with (copy / "trainer.py").open("a") as file:
            file.write('print("from the copy")\n')
        printed = recipe.shell(exact_job, "--save", "run", script=copy / "run.sh", cwd=tmp_path, NPROC_PER_NODE=count)
        assert printed.count("from the copy") == read_json(tmp_path / "run/args.json")["world_size"] == count

    @pytest.mark.scale
    def test_saved_on_two_ranks_and_resumed_on_one_two_or_four(self, recipe, exact_job, noisy_job, tmp_path):
        recipe(exact_job, "--save", tmp_path / "whole")
        noisy = [*noisy_job, "--train-iters", 6, "--num-workers", 1, "--save"]
        recipe.on_ranks(
            2,
            *([exact_job, "--stop-at-step", 2, "--save", tmp_path / name] for name in ("one", "four")),
            [noisy, tmp_path / "noisy"],
            [noisy, tmp_path / "two", "--stop-at-step", 1],
            [noisy, tmp_path / "two"],
        )
        assert not changed_tensors(tmp_path / "two/export", tmp_path / "noisy/export")
        recipe(exact_job, "--save", tmp_path / "one")
        recipe.on_ranks(4, [exact_job, "--save", tmp_path / "four"])
        for name in ("one", "four"):
            assert_same_training(tmp_path / name, tmp_path / "whole")
            assert predictions(tmp_path / name) == predictions(tmp_path / "whole")
            assert read_json(tmp_path / name / "eval.json")["samples"] == len(predictions(tmp_path / "whole"))
