"""One step of `--objective grpo`: draw, score, take advantages, step. Every rank runs all of it."""

from typing import Any

from tunebook.data import Batch
from tunebook.training import TrainStep
from tunebook.vlm import Policy, TextSample


def grpo_step(batch: Batch[TextSample], policy: Policy, step: TrainStep) -> tuple[Batch[TextSample], dict[str, Any]]:
    """Returns what was trained on, and the metrics."""
    groups = policy.draw(batch)
    policy.score(groups)
    for group in groups:
        # An output's advantage is how much better it is than the others for its prompt.
        group.advantages = (group.rewards - group.rewards.mean()) / (group.rewards.std(ddof=1) + 1e-4)
    drawn = policy.batch_of(groups, batch)
    return drawn, step(drawn, policy.loss_sum) | policy.figures()
