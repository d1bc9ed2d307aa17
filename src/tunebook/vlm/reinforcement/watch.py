"""What a step's groups show: the figures for the log, examples for the report, and whether anything is learned."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tunebook.core.errors import RunError, on_every_rank
from tunebook.data.selection import Selection
from tunebook.evaluation.examples import Example
from tunebook.hardware import ranks
from tunebook.settings.rewards import REWARD, RewardConfig
from tunebook.vlm.reinforcement.groups import Group

# A run stops when so many groups in a row, over so many steps, had equal rewards.
MOST_EVEN_GROUPS, MOST_EVEN_STEPS = 256, 3
GROUPS_SHOWN = 3


def totals_of(groups: Sequence[Group], copies: int) -> Counter[str]:
    """Over all ranks, of which so many have each group. Every rank must call this."""
    own: Any = Counter[str]()
    for group in groups:
        own.update(groups=1, even=group.is_even, alike=len({*group.texts}) == 1, tokens=group.tokens)
        own.update(outputs=len(group.outputs), reward=float(group.rewards.sum()))
        for output, scores in zip(group.outputs, group.scores, strict=True):
            own.update(capped=not output.stopped, surprise=-sum(output.log_probabilities))
            own.update({f"{REWARD}/{name}": value for name, value in scores.items()})
            own.update(f"scored/{name}" for name in scores)
    totals = Counter[str]()
    for each in ranks.gather(own)[::copies]:
        totals.update(each)
    return totals


def figures_of(totals: Counter[str], config: RewardConfig) -> dict[str, float]:
    if not (outputs := totals["outputs"]):
        return {}
    names = [choice.name for choice in config.rewards if totals[f"scored/{choice.name}"]]
    return {
        REWARD: totals[REWARD] / outputs,
        **{f"{REWARD}/{name}": totals[f"{REWARD}/{name}"] / totals[f"scored/{name}"] for name in names},
        "equal_groups": 100 * totals["even"] / totals["groups"],
        "output_tokens": totals["tokens"] / outputs,
        "entropy": totals["surprise"] / totals["tokens"],  # The drawn tokens are a sample of their distributions.
        "cap_rate": 100 * totals["capped"] / outputs,
    }


class Drought:
    """The steps since a reward last told two outputs apart."""

    def __init__(self, config: RewardConfig, total_steps: int) -> None:
        self._config, self._total_steps, self._totals = config, total_steps, Counter[str]()

    def note(self, totals: Counter[str]) -> None:
        """Raises on every rank once it has lasted too long, or through a whole short run."""
        self._totals.update(totals, steps=1)
        if totals["even"] < totals["groups"]:
            self._totals.clear()
        steps, groups = self._totals["steps"], self._totals["groups"]
        if groups and (steps == self._total_steps or (steps >= MOST_EVEN_STEPS and groups >= MOST_EVEN_GROUPS)):
            what = (
                f"for {steps} step(s), all outputs for a prompt have had the same reward, so nothing is being learned"
            )
            raise on_every_rank(RunError(f"{what}. Their mean is {self._mean(REWARD):.3g}. {self._why()}"))

    def _mean(self, name: str) -> float:
        return self._totals[name] / self._totals["outputs"]

    def _why(self) -> str:
        learned = f"If that is the best reward, the task is learned, and `--load {self._config.save}` gives the model"
        if self._mean("capped") > 0.5:
            return f"Most were cut off at --max-new-tokens {self._config.max_new_tokens}. Raise that"
        if self._totals["alike"] > self._totals["groups"] / 2:
            return f"The model mostly gives a prompt one and the same output. {learned}. Else raise --temperature"
        return (
            f"The outputs differ, but the reward does not tell them apart. {learned}. "
            "Else give partly right outputs some credit, or start from a model after supervised tuning"
        )


def examples_of(groups: Sequence[Group], records: Selection[Any]) -> list[Example]:
    """Those that teach the most."""
    examples = []
    for group in sorted(groups, key=lambda group: -group.rewards.std())[:GROUPS_SHOWN]:
        lines: dict[str, Any] = {}
        for place, number in enumerate((-group.rewards).argsort(kind="stable"), start=1):
            cut = ", cut off" * (not group.outputs[number].stopped)
            lines[f"{place}. reward {group.rewards[number]:.3g}{cut}"] = group.texts[number] or "(nothing)"
        examples.append(Example(records.id(group.prompt.index), lines, records.images(group.prompt.index)))
    return examples
