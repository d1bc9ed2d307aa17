"""Which weights train: the method's choice, then `freeze_cfg`, then --freeze-part and --train-part."""

from torch import nn

from tunebook.core import InputError
from tunebook.core.model import LORA_GROUP, apply_patterns, freeze_groups, group_of, matches

from .backbone import HEAD
from .config import Config, Parts
from .methods import METHODS, Choice

GROUPS = {
    **LORA_GROUP,
    **{name: (f"tuners.{name}.",) for name in METHODS if name not in LORA_GROUP},
    "head": (HEAD,),
    "backbone": ("",),
}


def freeze(model: nn.Module, choice: Choice, config: Config) -> None:
    freeze_groups(model, GROUPS, ["backbone"])
    patterns = [pattern for name in choice for pattern in METHODS[name].trains]
    for name, parameter in model.named_parameters():
        if group_of(name, GROUPS) == "backbone" and any(matches(name, pattern) for pattern in patterns):
            parameter.requires_grad_(True)

    # All freezing comes before all training, so that training wins whichever way it was asked for.
    _apply_parts(model, config.freeze_cfg.freeze_part, "freeze_part", trains=False)
    apply_patterns(model, freeze=config.freeze_part)
    _apply_parts(model, config.freeze_cfg.train_part, "train_part", trains=True)
    apply_patterns(model, train=config.train_part)


def _apply_parts(model: nn.Module, parts: Parts, key: str, *, trains: bool) -> None:
    for part, patterns in (("backbone", parts.backbone), ("head", parts.head)):
        members = {name: value for name, value in model.named_parameters() if name.startswith(HEAD) == (part == "head")}
        for pattern in patterns:
            found = [parameter for name, parameter in members.items() if matches(name, pattern)]
            if not found:
                raise InputError(f"freeze_cfg.{key}.{part}: {pattern!r} matches no parameter, such as {[*members][-1]}")
            for parameter in found:
                parameter.requires_grad_(trains)
