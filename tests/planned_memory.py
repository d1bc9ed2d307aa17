"""Measures in a real run what `plan` traces."""

import contextlib
from unittest import mock

import torch
from torch.profiler import profile

from tests.helpers import read_json, steps
from tunebook.hardware import ranks
from tunebook.training.step import TrainStep


def peak_bytes(work):
    """Its result, and the most that torch's allocator held beyond what it held before."""
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as trace:
        result = work()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return result, int(changes.cumsum(0).max())


@contextlib.contextmanager
def measuring_steps():
    """Each step's metrics get `peak_bytes`, of the fullest rank. The first step also makes the optimizer's state."""
    plain = TrainStep.__call__

    def step(self, *args):
        metrics, peak = peak_bytes(lambda: plain(self, *args))
        return metrics | {"peak_bytes": max(ranks.gather(peak))}

    with mock.patch.object(TrainStep, "__call__", step):
        yield


def assert_planned(recipe, flags, run, name, world_size=1):
    """Judges only what is traced. The weights and the optimizer's state, which are exact, would flatter it."""
    recipe("plan", flags, "--world-size", world_size, "--device-memory-gib", 1000, "--save", run / "plan")
    parts = read_json(run / "plan/plan.json")["bytes_per_device"]
    planned, measured = parts["gradients"] + parts["activations"] + parts["buffers"], max(steps(run, "peak_bytes")[1:])
    print(f"{name}: measured {measured >> 20} MiB, planned {planned / measured - 1:+.1%}")
    assert abs(planned / measured - 1) < 0.1
