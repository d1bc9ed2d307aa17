"""The settings of a recipe that takes scorers: as further scores, and as the rewards of GRPO."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from tunebook.core.errors import InputError
from tunebook.settings.language import PreferenceConfig
from tunebook.settings.marks import PRIVATE, Affects, UsedBy, flag

WITH_REFERENCE = ("exact", "edit", "anls", "token_f1", "teds", "fields", "iou")
BUILT_IN = (*WITH_REFERENCE, "stops", "checks")
REWARD = "reward"  # the weighted sum
COUNTS = (
    "samples",
    "trained_on",
    "cap_rate",
    "loop_rate",
    "true_loop_rate",
    "cap_only_rate",
    "valid_json",
    "field_f1",
)  # in every evaluation
SCORER = re.compile(r"(?:(?P<file>.+\.py):)?(?P<name>\w+)(?:=(?P<weight>-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?))?")
GRPO_DRAWS, GRPO_SHARE_OF_LR = 8, 0.1


def draws_in_training(config: object) -> int:
    """The size of a group, or 0 without GRPO."""
    return config.draws if isinstance(config, RewardConfig) and config.reinforces else 0


class Choice(NamedTuple):
    name: str
    weight: float
    file: Path | None  # of the user's own function

    @classmethod
    def of(cls, text: str) -> "Choice":
        if not (found := SCORER.fullmatch(text)) or not (found["file"] or found["name"] in BUILT_IN):
            raise InputError(f"{text} is no scorer. Name one of {', '.join(BUILT_IN)}, or your own as FILE.py:FUNCTION")
        file = Path(found["file"]).expanduser() if found["file"] else None
        return cls(found["name"], float(found["weight"] or 1), file)


@dataclass(frozen=True)
class RewardConfig(PreferenceConfig):
    """What a recipe has that also takes --metric, and trains with a `Policy`."""

    # They name code, so only the command gives them, and never a folder's record.
    GROUP = "scorers", UsedBy("train", "eval", "check", "plan", "pairs"), Affects.JOB | Affects.SCORES

    metric: Annotated[tuple[str, ...], PRIVATE] = ()
    """Further scores: exact, edit, anls, token_f1, teds, fields, iou, stops, checks, or your FILE.py:FUNCTION."""
    reward: Annotated[tuple[str, ...], UsedBy("train", "check", "plan"), PRIVATE] = ()
    """What --objective grpo raises: the sum of such scorers, each with any weight, as in `edit stops=0.2`."""
    scorer_seconds: Annotated[float, Affects.JOB] = 60.0
    """Stop if your own scorer takes longer than this for one output, or to load."""

    objective: Literal["sft", "dpo", "simpo", "grpo"] = "sft"  # type: ignore[assignment]
    """Imitate each answer (sft), prefer a chosen answer to a rejected one (dpo, simpo), or raise a --reward (grpo)."""
    beta: Annotated[float | None, UsedBy("train", "plan")] = None
    """Higher keeps the model nearer to the loaded one (default: 0.1 for dpo, 2 for simpo, no KL term for grpo)."""
    draws: Annotated[int, UsedBy("pairs", "train", "plan"), Affects.OUTPUTS | Affects.WEIGHTS] = 4
    """Answers to sample for each row, at --temperature or else at 1 (8 for grpo). `pairs` adds the likeliest one."""
    temperature: Annotated[float, UsedBy("predict", "train"), Affects.OUTPUTS | Affects.WEIGHTS] = 0.0
    """Draw each token at this temperature, as --seed decides; 0 takes the likeliest, and means 1 for grpo."""

    def __post_init__(self) -> None:
        self._require_distinct_names()
        super().__post_init__()
        self.require_at_least(0.001, "scorer_seconds")
        if self.reinforces != bool(self.reward):
            raise InputError("--objective grpo and --reward go together, as in `--objective grpo --reward edit`")
        if self.reinforces:
            self.require_at_least(2, "draws")
            if not any(choice.weight for choice in self.rewards):
                raise InputError("every --reward has a weight of 0, so nothing would be learned")
            if self.cut_long_samples:
                raise InputError("--objective grpo cuts no sample, so it takes no --cut-long-samples")

    def _require_distinct_names(self) -> None:
        chosen = {(choice.name, choice.file) for choice in map(Choice.of, (*self.metric, *self.reward))}
        names = [name for name, _ in chosen] + [REWARD, *COUNTS]
        for name, file in chosen:
            if file and (names.count(name) > 1 or name in (*BUILT_IN, *self.SCORES)):
                raise InputError(f"another score is called {name}. Give the function in {file} another name")
        for setting in ("metric", "reward"):
            if len({Choice.of(each).name for each in getattr(self, setting)}) < len(getattr(self, setting)):
                raise InputError(f"{flag(setting)} names a scorer twice")

    def with_method_defaults(self, given: Collection[str]) -> Self:
        config = super().with_method_defaults(given)
        if self.reinforces and "draws" not in given:
            config = replace(config, draws=GRPO_DRAWS)
        if self.reinforces and "lr" not in given:
            usual = self.LORA_LR if self.lr == self.LORA_LR else type(self).lr
            config = replace(config, lr=self.lr_for_objective(usual))
        return config

    def lr_for_objective(self, supervised_lr: float) -> float:
        return float(f"{supervised_lr * GRPO_SHARE_OF_LR:.3g}") if self.reinforces else supervised_lr

    @classmethod
    def idle_by_default(cls, verb: str) -> Collection[str]:
        return ("draws", "temperature") if verb in ("train", "plan") else ()

    def idle_in(self, verb: str) -> Collection[str]:
        return () if self.reinforces else super().idle_in(verb)

    @property
    def reinforces(self) -> bool:
        return self.objective == "grpo"

    @property
    def rewards(self) -> list[Choice]:
        return [*map(Choice.of, self.reward)]

    @property
    def scorers(self) -> list[Choice]:
        """All that an evaluation reports."""
        name = (self.export_best or "").rpartition("/")[2]
        best = [name] * (name in BUILT_IN and name not in self.SCORES)
        return [*{choice.name: choice for choice in map(Choice.of, (*best, *self.metric, *self.reward))}.values()]

    @property
    def directions(self) -> Mapping[str, Literal["min", "max"]]:
        names = [*BUILT_IN, *(choice.name for choice in self.scorers), *[REWARD] * self.reinforces]
        return {**self.SCORES, **dict.fromkeys(names, "max")}

    def needs_references(self, *, training: bool) -> bool:
        """Whether every row must have an answer."""
        chosen = self.rewards if training else self.scorers
        return not chosen or any(choice.name in WITH_REFERENCE for choice in chosen)

    @property
    def identity(self) -> dict[str, str]:
        """For `Run.describe`."""
        rewards = " ".join(f"{name}={weight:g}" for name, weight, _ in self.rewards)
        return {"--objective": self.objective} | ({"--reward": rewards} if rewards else {})
