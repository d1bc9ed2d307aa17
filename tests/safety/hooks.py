"""Ways to act at a chosen moment of a run, in this process or in a rank."""

import importlib
import os
from contextlib import contextmanager
from unittest import mock

from tunebook.training.run import Run


@contextmanager
def after_step(number, action, rank=None):
    log_step = Run.log_step

    def log_and_act(run, batch, metrics):
        log_step(run, batch, metrics)
        if batch.step == number and rank in (None, int(os.environ.get("RANK", "0"))):
            action()

    with mock.patch.object(Run, "log_step", log_and_act):
        yield


@contextmanager
def before_each(owner, name, action):
    """`owner` may be a module's name, which unlike a module can travel to a rank."""
    owner = importlib.import_module(owner) if isinstance(owner, str) else owner
    plain = getattr(owner, name)

    def act_and_call(*args, **kwargs):
        action()
        return plain(*args, **kwargs)

    with mock.patch.object(owner, name, act_and_call):
        yield


def saved_steps(run):
    return sorted(int(path.parent.name[5:]) for path in run.glob("checkpoints/step-*/checkpoint.json"))


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant(folder, *names):
    """Returns a check that the files are still as they were."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my own {name}")
    return lambda: all((folder / name).read_text() == f"my own {name}" for name in names)
