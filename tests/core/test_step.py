import io
import json
import math
import sys
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from torch import nn
from transformers import get_scheduler

from tunebook import console
from tunebook.core.errors import InputError, RunError
from tunebook.data import shared_memory
from tunebook.data.batches import Batches
from tunebook.data.samples import Batch, MicroBatch, Sample
from tunebook.data.sampling import Order, assign_to_ranks
from tunebook.settings.common import RunConfig
from tunebook.training.metrics import MetricsLog
from tunebook.training.schedule import learning_rate
from tunebook.training.step import TrainStep, build_optimizer
from tunebook.training.trackers import require_trackers, start_trackers


@pytest.mark.parametrize(
    ("ours", "theirs"), [("cosine", "cosine"), ("linear", "linear"), ("constant", "constant_with_warmup")]
)
def test_schedules_follow_transformers_without_its_first_step_at_zero(ours, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    factor = get_scheduler(theirs, optimizer, num_warmup_steps=7, num_training_steps=100).lr_lambdas[0]
    rates = [learning_rate(step, 100, RunConfig(lr=1, lr_schedule=ours, warmup_ratio=0.07)) for step in range(1, 101)]
    assert rates == pytest.approx([*map(factor, range(1, 8)), *map(factor, range(7, 100))])


@given(samples=st.integers(1, 40), size=st.integers(1, 12), seed=st.none() | st.integers(0, 2**40))
def test_each_epoch_has_every_sample_once(samples, size, seed):
    order = Order(samples, size, seed)
    length = order.steps_per_epoch
    epochs = [
        [index for step in range(1, length + 1) for index in order.indices(first + step)]
        for first in (0, 10**5 * length)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(samples))
    assert samples < 15 or (epochs[0] == epochs[1]) == (seed is None)


@given(
    costs=st.lists(st.integers(0, 1000), min_size=1, max_size=30),
    world=st.integers(1, 5),
    size=st.integers(1, 4),
    mode=st.sampled_from(["in order", "packed", "padded"]),
)
def test_dealing_gives_each_sample_once_and_all_ranks_as_many_passes(costs, world, size, mode):
    shares = assign_to_ranks(
        range(len(costs)), world, size, None if mode == "in order" else costs, padded=mode == "padded"
    )
    assert sorted(index for share in shares for part in share for index in part) == list(range(len(costs)))
    assert {len(share) for share in shares} == {math.ceil(len(costs) / world / size)}
    assert max(len(part) for share in shares for part in share) <= size


def test_dealing_balances_cost():
    costs = [9, 8, 1, 2]
    assert assign_to_ranks(range(4), 2, 2, None) == [[[0, 1]], [[2, 3]]]
    assert assign_to_ranks(range(4), 2, 2, costs) == [[[0, 2]], [[1, 3]]]
    assert assign_to_ranks(range(4), 1, 2, costs, padded=True) == [[[0, 1], [3, 2]]]


def make_step(model, dtype=torch.float32, blocks=(), **settings):
    config = RunConfig(**{"lr": 0.1, "lr_schedule": "constant", "warmup_ratio": 0} | settings)
    step = TrainStep(model, build_optimizer(model, config, dtype), config, 100, dtype, blocks=blocks)
    return step, lambda loss, number=1: step(Batch(number, [MicroBatch([])], 1, 1, 1), lambda _: loss())


def test_no_decay_on_norms_and_biases():
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    before = [parameter.detach().clone() for parameter in model.parameters()]
    make_step(model, weight_decay=0.5)[1](lambda: 0 * model(torch.ones(2)).sum())
    torch.testing.assert_close(list(model.parameters()), [0.95 * before[0], *before[1:]])


@pytest.mark.parametrize(("limit", "expected"), [(0, 5.0), (2, 2.0), (9, 5.0)])
def test_clipping(limit, expected):
    model = nn.Linear(2, 1, bias=False)
    step, run = make_step(model, clip_grad=limit)
    assert run(lambda: model(torch.tensor([3.0, 4.0])).sum())["grad_norm"] == pytest.approx(5)
    assert step.optimizer.state[model.weight]["exp_avg"].norm().item() == pytest.approx(0.1 * expected)


def test_non_finite_gradients_stop_or_are_counted():
    model = nn.Linear(2, 1)
    before = model.weight.detach().clone()

    def bad_gradient():
        return (0 * model(torch.ones(2))).sqrt().sum()

    with pytest.raises(RunError, match="step 1: the gradient is not finite"):
        make_step(model)[1](bad_gradient)
    run = make_step(model, on_non_finite="skip")[1]
    assert [run(bad_gradient)["skipped_steps"] for _ in range(24)] == list(range(1, 25))
    assert torch.equal(model.weight, before)
    with pytest.raises(RunError, match="25 steps in a row"):
        run(bad_gradient)


def test_fp16_scales_the_loss_and_backs_off():
    model = nn.Linear(1, 1, bias=False)
    step, run = make_step(model, torch.float16)
    # 1e-9 is zero in fp16 unless it is scaled.
    assert run(lambda: model(torch.ones(1)).float().sum() * 1e-9)["grad_norm"] == pytest.approx(1e-9, rel=0.01)
    norms = [run(lambda: model(torch.ones(1)).float().sum() * 3)["grad_norm"] for _ in range(3)]
    assert not math.isfinite(norms[1]) and norms[2] == 3 and step.counters.loss_scale == 2**14


def test_the_first_step_checks_that_gradients_arrive(capsys):
    blocks = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    with pytest.raises(RunError, match=r"^0 ran with trainable weights but got no gradient"):
        make_step(blocks, blocks=blocks)[1](lambda: blocks[1](blocks[0](torch.ones(2)).detach()).sum())
    step, run = make_step(blocks, blocks=blocks)
    run(lambda: blocks[1](0 * blocks[0](torch.ones(2))).sum())
    step.warn_of_unreached_weights()
    assert "unchanged: 2.weight, 2.bias" in capsys.readouterr().out


def test_a_first_step_with_gradients_of_zero_everywhere_ends_the_run(capsys):
    model = nn.Linear(2, 2)
    with pytest.raises(RunError, match="the loss is 30, but every gradient is zero"):
        make_step(model)[1](lambda: 30 * torch.tanh(model(torch.ones(2)).sum() + 1000))
    model.zero_grad()
    make_step(model)[1](lambda: 0 * model(torch.ones(2)).sum())
    assert "loss and gradients are all zero" in capsys.readouterr().out


@pytest.mark.parametrize("terminal", [True, False])
def test_a_bar_on_a_terminal_and_lines_in_a_log(tmp_path, monkeypatch, terminal):
    screen = io.StringIO()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(console, "console", Console(file=screen, force_terminal=terminal, width=100))
    metrics = MetricsLog(tmp_path / "metrics.jsonl", 0, 2, [])
    for step in (1, 2):
        metrics.training({"step": step, "loss": 0.5})
    metrics.close()
    assert ("━" in screen.getvalue()) == terminal == ("step 2/2  loss 0.5  eta 0:00:00" not in screen.getvalue())


@pytest.mark.parametrize("name", ["wandb", "swanlab"])
def test_hosted_trackers_get_settings_and_metrics(name, tmp_path, monkeypatch):
    """Against a stand-in for the package, since the real ones talk to a service."""
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=f"pip install {name}"):
        require_trackers([name])

    seen = {}
    run = SimpleNamespace(
        log=lambda values, step: seen.update(values, step=step), finish=lambda: seen.update(finished=True)
    )
    settings = SimpleNamespace(update=lambda values, **_: seen.update(values))
    config = type("Config", (dict,), {"update": staticmethod(settings.update)})()
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(init=lambda **_: run, config=config))
    metrics = MetricsLog(tmp_path / "metrics.jsonl", 0, 1, start_trackers([name], tmp_path, {"seed": 3}))
    metrics.training({"step": 1, "loss": 0.5})
    metrics.close()
    assert seen == {"seed": 3, "loss": 0.5, "step": 1, "finished": True}


def test_resuming_far_into_a_run_reads_only_what_it_needs(tmp_path, monkeypatch):
    path = tmp_path / "metrics.jsonl"
    lines = [f'{{"step": {step}, "loss": 1.0}}\n' for step in range(1, 100_003)]
    path.write_text('{"step": 0, "eval/a": 1, "eval/b": 2}\n' + "".join(lines) + '\0\0\n{"step": 1')
    parsed = []
    monkeypatch.setattr(
        "tunebook.training.metrics.json",
        SimpleNamespace(loads=lambda text: parsed.append(text) or json.loads(text)),
    )
    assert MetricsLog(path, 100_000, 200_000, []).evaluations == {0: {"a": 1, "b": 2}}
    assert len(parsed) < 10 and path.read_text().endswith(lines[99_999])

    loaded = []
    dataset = type(
        "Rows",
        (),
        {
            "__len__": lambda _: 10,
            "load": lambda _, index, epoch: loaded.append(epoch) or Sample(index=index, tokens=1),
        },
    )
    config = RunConfig(train_iters=200_000, global_batch_size=5, num_workers=0)
    assert next(Batches(dataset(), config).after(100_000)).step == 100_001 and loaded == [50_000] * 5


@dataclass(kw_only=True)
class Assorted(Sample):
    tensors: list


class AssortedRows:
    def __len__(self):
        return 4

    def load(self, index, epoch):
        grid = torch.arange(15.0).view(3, 5) + index
        tensors = [grid[0] > 2, grid.T, grid.bfloat16(), grid[:0], grid[1, 1].long()]
        return Assorted(index=index, tokens=1, tensors=tensors)


def test_a_worker_delivers_a_step_unchanged_and_in_one_block():
    batches = [*Batches(AssortedRows(), RunConfig(global_batch_size=2, num_workers=1, device="cpu")).after(0)]
    assert [batch.samples for batch in batches] == [2, 2]
    for samples in (batch.micro_batches[0].samples for batch in batches):
        for sample in samples:
            torch.testing.assert_close(sample.tensors, AssortedRows().load(sample.index, 0).tensors, rtol=0, atol=0)
        assert len({tensor.untyped_storage().data_ptr() for sample in samples for tensor in sample.tensors}) == 1


def test_a_delivered_block_is_freed_without_the_garbage_collector():
    rest, block = shared_memory.wrap([torch.ones(3)])
    alive = weakref.ref(block)
    shared_memory.unwrap(rest, block)
    del block
    assert alive() is None
