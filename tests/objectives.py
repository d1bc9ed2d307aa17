"""DPO, SimPO and GRPO as their papers write them, with a second model for the reference."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.nn import functional

from tests.helpers import steps, write_lines
from tunebook.training import TrainStep
from tunebook.vlm import Policy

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
        found.update({name: weight.grad.to("cpu", copy=True) for name, weight in weights if weight.grad is not None})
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


REWARDS = '''
import zlib

def luck(output, row):
    """The same for all outputs of every third row."""
    return 0.1 if row["number"] % 3 == 1 else zlib.crc32(output.raw.encode()) % 100 / 100
'''


def grpo_flags(rows, folder):
    """For these rows, whose paths start at `folder`, and a reward that an untrained model's outputs differ in."""
    (folder / "rewards.py").write_text(REWARDS)
    data = write_lines(folder / "numbered.jsonl", [row | {"number": n} for n, row in enumerate(rows)])
    return ["--objective", "grpo", "--reward", f"{folder / 'rewards.py'}:luck=2", "--draws", 3, "--data-path", data]


@contextmanager
def first_groups():
    """Those of the first step that runs inside: each one's row number, outputs with any stop token, and rewards."""
    found, batch_of = [], Policy.batch_of

    def note(policy, groups, batch):
        own = [(g.prompt.index, [each.with_stop_token for each in g.outputs], g.rewards.tolist()) for g in groups]
        found.extend([] if found else own)
        return batch_of(policy, groups, batch)

    with mock.patch.object(Policy, "batch_of", note):
        yield found


def continuing(model, prompt, tokens, temperature):
    """The stock model's log-probabilities of these tokens after the stock inputs."""
    inputs, added = dict(prompt), torch.tensor([tokens])
    for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
        more = added if name == "input_ids" else torch.full_like(added, name == "attention_mask")
        inputs[name] = torch.cat([inputs[name], more], dim=1)
    logits = model(**inputs).logits[0, -len(tokens) - 1 : -1] / temperature
    return logits.log_softmax(dim=1).gather(1, added.T)[:, 0]


def grpo_loss(groups, prompts, policy, reference=None, *, beta=0, temperature=1):
    """A loss with the gradient of DAPO's: one pass for each output, and a second model for the reference."""
    terms = []
    for index, outputs, rewards in groups:
        rewards = torch.tensor(rewards, dtype=torch.float64)
        for tokens, advantage in zip(outputs, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            own = continuing(policy, prompts[index], tokens, temperature)
            terms.append(-float(advantage) * own)
            if beta:  # The gradient of the KL divergence, as a score function.
                terms[-1] += beta * (own - continuing(reference, prompts[index], tokens, temperature)).detach() * own
    return torch.cat(terms).mean()
