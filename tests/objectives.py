"""DPO and SimPO as their papers write them, with a second model for the reference."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.nn import functional

from tests.helpers import steps
from tunebook.training import TrainStep

FIGURES = ("loss", "margin", "ranked_rightly", "chosen_log_probability", "rejected_log_probability")


def figures_of(policy, reference, *, beta, sft_weight=0, gamma=0):
    """Each model is given as its token log-probabilities: (chosen, rejected) for each pair. SimPO has no reference."""
    rows = []
    for number, (chosen, rejected) in enumerate(policy):
        if reference:
            margin = beta * (chosen.sum() - reference[number][0].sum() - rejected.sum() + reference[number][1].sum())
        else:
            margin = beta * (chosen.mean() - rejected.mean())
        loss = -functional.logsigmoid(margin - gamma) - sft_weight * chosen.mean()
        rows.append(torch.stack([loss, margin, 100.0 * (margin > 0), chosen.mean(), rejected.mean()]))
    return dict(zip(FIGURES, torch.stack(rows).mean(dim=0), strict=True))


@contextmanager
def first_gradients():
    """Those of the first step that runs inside, by name and before clipping."""
    found, update = {}, TrainStep._update

    def note_and_update(step, *arguments):
        weights = () if found else step.model.named_parameters()
        found.update({name: weight.grad.clone() for name, weight in weights if weight.grad is not None})
        update(step, *arguments)

    with mock.patch.object(TrainStep, "_update", note_and_update):
        yield found


def assert_step(run, step, expected, model, gradients):
    """The logged figures are the `expected` ones, and the gradients are those of its loss in `model`."""
    for name, value in expected.items():
        assert steps(run, name)[step - 1] == pytest.approx(value.item(), abs=1e-5), name
    assert_gradients(gradients, expected["loss"], model)


def assert_gradients(gradients, loss, model):
    loss.backward()
    reached = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    torch.testing.assert_close(gradients, reached, atol=1e-5, rtol=0)
