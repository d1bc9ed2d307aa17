"""Which weights train: the method's choice, then `freeze_cfg`, then --freeze-part and --train-part."""

import re

from transformers import PreTrainedModel

from tunebook import InputError, first_few
from tunebook.model import LORA_GROUP, apply_patterns, freeze_groups, group_of, matches

from .config import Config, Patterns
from .model.backbone import HEAD, Backbone
from .model.methods import METHODS, Choice

GROUPS = {
    **LORA_GROUP,
    **{name: (f"tuners.{name}.",) for name in METHODS if name not in LORA_GROUP},
    "head": (HEAD,),
    "backbone": ("",),
}


def groups_of(model: PreTrainedModel) -> dict[str, tuple[str, ...]]:
    return GROUPS | {"head": Backbone(model).head_prefixes}


def freeze(model: PreTrainedModel, choice: Choice, config: Config) -> None:
    groups = groups_of(model)
    freeze_groups(model, groups, ["backbone"])
    patterns = [pattern for name in choice for pattern in METHODS[name].trains]
    for name, parameter in model.named_parameters():
        if group_of(name, groups) == "backbone" and any(matches(name, pattern) for pattern in patterns):
            parameter.requires_grad_(True)

    # All freezing comes before all training, so that training wins whichever way it was asked for.
    _apply_patterns(model, config.freeze_cfg.freeze_part, "freeze_part", trains=False)
    apply_patterns(model, freeze=config.freeze_part)
    _apply_patterns(model, config.freeze_cfg.train_part, "train_part", trains=True)
    apply_patterns(model, train=config.train_part)
    for module in Backbone(model).unread:
        module.requires_grad_(False)


def _apply_patterns(model: PreTrainedModel, parts: Patterns, key: str, *, trains: bool) -> None:
    head = Backbone(model).head_prefixes
    for part, patterns in (("backbone", parts.backbone), ("head", parts.head)):
        members = {name: value for name, value in model.named_parameters() if name.startswith(head) == (part == "head")}
        for pattern in patterns:
            found = [parameter for name, parameter in members.items() if matches(name, pattern)]
            if not found:
                raise InputError(f"freeze_cfg.{key}.{part}: {pattern!r} matches no parameter. {_examples([*members])}")
            for parameter in found:
                parameter.requires_grad_(trains)


def _examples(names: list[str]) -> str:
    """One of each kind, whatever its block."""
    kinds = {re.sub(r"\d+", "", name).removesuffix(".bias").removesuffix(".weight"): name for name in names}
    return f"Its names are like {first_few([*kinds.values()], 30)}"
