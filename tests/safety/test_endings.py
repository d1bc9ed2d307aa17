"""Whatever ends a run on purpose saves the last finished step, and says which."""

import os
import shutil
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import psutil
import pytest
import torch.distributed.checkpoint as dcp

from tests.helpers import assert_same_training, changed_tensors, finish, noise, read_json, steps, tensors
from tests.safety.hooks import after_step, before_each, saved_steps
from tests.survival import wait_until
from tunebook.data.batches import Batches
from tunebook.hardware import stalls
from tunebook.vlm.generation import engine
from tunebook.weights import export


@pytest.fixture(autouse=True)
def default_hangup():
    """Under nohup, pytest inherits an ignored SIGHUP, which a run then leaves ignored."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def send(number):
    return partial(signal.raise_signal, number)


def truncate(picture):
    picture.write_bytes(picture.read_bytes()[:200])


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("glm4v_moe", signal.SIGINT),
        ("deepseek_ocr2", signal.SIGHUP),
        ("luke_squad", signal.SIGHUP),
        ("vision_petl", signal.SIGINT),
    ],
)
def test_a_signal_saves_the_step(jobs, tmp_path, name, number):
    job, run, before = jobs(name), tmp_path / "run", signal.getsignal(number)
    with after_step(2, send(number)):
        assert "after saving step 2" in job(run, "--train-iters", 3, status=128 + number)
    assert saved_steps(run) == [2] and signal.getsignal(number) == before
    assert "resuming after step 2" in job(run, "--train-iters", 3)
    job(tmp_path / "whole", "--train-iters", 3)
    assert not changed_tensors(run / "export", tmp_path / "whole/export")


def test_nohup_keeps_its_meaning(petl, tmp_path):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with after_step(2, send(signal.SIGHUP)):
        petl(tmp_path / "run")
    assert len(steps(tmp_path / "run")) == 6


def test_a_signal_in_generation_ends_it_after_one_token(glm, tmp_path):
    tokens = []
    with before_each(engine, "run_tokens", lambda: tokens.append(signal.raise_signal(signal.SIGTERM))):
        printed = glm(tmp_path / "run", glm.scored, "--eval-interval", 2, "--max-new-tokens", 500, status=143)
    assert len(tokens) == 1 and "after saving step 2" in printed and saved_steps(tmp_path / "run") == [2]


def test_a_signal_in_an_evaluation_does_not_wait_for_the_rest(petl, tmp_path):
    batches = []

    def signal_in_evaluation():
        if saved_steps(tmp_path / "run"):
            batches.append(signal.raise_signal(signal.SIGTERM))

    with before_each(Batches, "_agree", signal_in_evaluation):
        assert "after saving step 6" in petl(tmp_path / "run", petl.scored, "--eval-batch-size", 1, status=143)
    assert len(batches) == 1 and not (tmp_path / "run/eval.json").exists()


def test_a_signal_in_the_export_leaves_the_last_checkpoint_in_the_bucket(glm, tmp_path):
    with before_each(export, "write_model_files", send(signal.SIGTERM)):
        glm(tmp_path / "run", "--train-url", tmp_path / "bucket", status=143)
    assert saved_steps(tmp_path / "bucket") == [6] and not (tmp_path / "run/export").exists()


def test_a_broken_evaluation_picture_costs_no_step(petl, tmp_path):
    held_out = shutil.copytree(petl.data.parent, tmp_path / "held-out")
    truncate(held_out / "3.png")
    printed = petl(
        tmp_path / "run",
        "--eval-data-path",
        held_out / petl.data.name,
        "--eval-interval",
        4,
        "--allow-overlap",
        status=2,
    )
    assert "3.png is broken" in printed and "Step 4 is saved" in printed and saved_steps(tmp_path / "run") == [4]


def class_folders(root):
    for number in range(6):
        noise(root / "ab"[number // 3] / f"{number}.png", 50, 50, number)
    return ["--data-path", root, "--val-ratio", 0], root / "b/3.png"


@pytest.mark.parametrize("name", ["glm4v_moe", "deepseek_ocr2", "vision_petl", "class folders"])
def test_deleting_the_broken_picture_and_skipping_resumes(jobs, tmp_path, name):
    job = jobs(name.replace("class folders", "vision_petl"))
    flags, picture = class_folders(tmp_path / "photos") if " " in name else ([], job.data.parent / "3.png")
    flags += ["--val-ratio", 0] * (name == "vision_petl")
    truncate(picture)
    job(tmp_path / "whole", flags, "--on-bad-row", "skip")
    assert "Step 3 is saved" in job(tmp_path / "run", flags, status=2)
    picture.unlink()
    assert "3.png does not exist" in job(tmp_path / "run", flags, status=2)
    assert "resuming after step 3" in job(tmp_path / "run", flags, "--on-bad-row", "skip")
    assert steps(tmp_path / "run") == steps(tmp_path / "whole")
    assert not changed_tensors(tmp_path / "run/export", tmp_path / "whole/export")


def test_a_class_folder_may_get_its_broken_picture_mended_but_no_other_changed(petl, tmp_path):
    flags, picture = class_folders(tmp_path / "photos")
    flags.append("--no-fit-head")  # which would have gone without the broken image
    petl(tmp_path / "whole", flags)
    truncate(picture)
    petl(tmp_path / "run", flags, status=2)
    noise(picture.with_name("4.png"), 60, 60)
    assert "the training data differs" in petl(tmp_path / "run", flags, status=2)
    class_folders(tmp_path / "photos")
    assert "resuming after step 3" in petl(tmp_path / "run", flags)
    assert steps(tmp_path / "run") == steps(tmp_path / "whole")


def test_a_killed_worker_costs_no_step(petl, tmp_path):
    others = set(psutil.Process().children())

    def kill_worker():
        for worker in set(psutil.Process().children()) - others:
            worker.kill()

    with after_step(2, kill_worker), mock.patch("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2):
        printed = petl(tmp_path / "run", "--num-workers", 1, "--train-iters", 50, status=1)
    (saved,) = saved_steps(tmp_path / "run")
    assert "loader worker was killed" in printed and f"Step {saved} is saved" in printed, printed
    assert 2 <= saved == len(steps(tmp_path / "run"))


def test_editing_the_data_stops_the_run_but_touching_it_does_not(glm, tmp_path):
    text = glm.data.read_text()
    with after_step(1, glm.data.touch), after_step(3, lambda: glm.data.write_text(" " * 40 + text)):
        printed = glm(tmp_path / "run", "--on-bad-row", "skip", status=2)
    assert f"{glm.data} has changed" in printed and "skipped" not in printed and saved_steps(tmp_path / "run") == [3]
    glm.data.write_text(text)
    assert "resuming after step 3" in glm(tmp_path / "run", "--on-bad-row", "skip")


def test_training_goes_on_while_a_checkpoint_is_written(glm, tmp_path):
    """The writer is held back until two more steps have changed the weights."""
    go = threading.Event()
    with before_each(dcp, "save", lambda: go.wait(20) or pytest.fail("training waited")), after_step(5, go.set):
        glm(tmp_path / "async", "--save-interval", 3)
    glm(tmp_path / "sync", "--save-interval", 3, "--save-mode", "sync")
    for name in ("async", "sync"):
        glm.recipe("export", "--load", tmp_path / name / "checkpoints/step-3", "--save", tmp_path / f"{name}-3")
    assert not changed_tensors(tmp_path / "async-3", tmp_path / "sync-3")
    assert changed_tensors(tmp_path / "async-3", tmp_path / "async/export")


def hanging_up_on_rank_one():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Ranks come from a fork server, which `default_hangup` cannot reach.
    return after_step(1, send(signal.SIGHUP), rank=1)


def test_two_ranks_save_together_when_one_is_signalled_or_finds_a_bad_row(glm, tmp_path):
    run, signalled = tmp_path / "run", hanging_up_on_rank_one
    assert "after saving step 1" in glm.recipe.on_ranks(2, glm.on_two_ranks(run), around=signalled, status=129)
    truncate(glm.data.parent / "5.png")
    assert "Step 2 is saved" in glm.recipe.on_ranks(2, glm.on_two_ranks(run), status=2)
    for folder in (run, tmp_path / "whole"):
        glm.recipe(glm.on_two_ranks(folder, "--on-bad-row", "skip"))
    assert_same_training(run, tmp_path / "whole")


def interrupt_twice_and_hang():
    for _ in range(2):
        signal.raise_signal(signal.SIGINT)
    time.sleep(60)


def test_a_second_ctrl_c_ends_at_once(petl, tmp_path):
    around = partial(after_step, 2, interrupt_twice_and_hang)
    petl.recipe.on_ranks(1, [*petl.flags, "--save", tmp_path / "run"], around=around, status=130)
    assert not saved_steps(tmp_path / "run")


@pytest.mark.scale
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_the_launcher_passes_signals_on(glm, tmp_path, number):
    run = tmp_path / "run"
    process = glm.recipe.start(glm.on_two_ranks(run, "--train-iters", 10_000, "--num-workers", 1), NPROC_PER_NODE=2)
    process.is_alive = lambda: process.poll() is None
    wait_until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size, process)
    process.send_signal(number)
    assert "after saving step" in finish(process, 128 + number) and saved_steps(run) == [len(steps(run))]


def stop_process():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(600)


@contextmanager
def freezing_rank_one(action):
    with mock.patch.multiple(stalls, SECONDS_BEFORE_WARNING=1.5, SECONDS_AFTER_SIGNAL=2), after_step(2, action, rank=1):
        yield


@pytest.mark.parametrize(
    ("action", "word", "signalled"),
    [
        (stop_process, "Silent", False),
        (hang, "Behind", True),
        pytest.param(stop_process, "Silent", True, marks=pytest.mark.scale),
        pytest.param(hang, "Behind", False, marks=pytest.mark.scale),
    ],
)
def test_a_frozen_rank_is_named_and_ends_the_job(petl, tmp_path, action, word, signalled):
    log, flags = tmp_path / "log", petl.on_two_ranks(tmp_path / "run", "--stall-minutes", 30 if signalled else 0.07)
    first, frozen = petl.recipe.start_ranks(2, [flags], log, partial(freezing_rank_one, action))
    try:
        wait_until(lambda: log.exists() and "warning: the job has got nowhere" in log.read_text(), first)
        if signalled:
            first.terminate()
        first.join(30)
    finally:
        first.kill()
        frozen.kill()
    warning, error = (line for line in log.read_text().splitlines() if "got nowhere" in line)
    assert first.exitcode == (143 if signalled else 1) and f"{word}: rank 1 on" in warning and "rank 1 on" in error


def test_a_long_export_on_one_rank_is_no_stall(glm, tmp_path):
    around = partial(before_each, export.__name__, "write_model_files", partial(time.sleep, 5))
    printed = glm.recipe.on_ranks(2, glm.on_two_ranks(tmp_path / "run", "--stall-minutes", 0.05), around=around)
    assert "nowhere" not in printed and tensors(tmp_path / "run/export")
    assert read_json(tmp_path / "run/args.json")["world_size"] == 2
