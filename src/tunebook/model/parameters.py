"""Which parameters train: freezing by pattern, and the table that shows the result."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from tunebook.console import format_table
from tunebook.core.errors import InputError, first_few

# A group's name, and patterns for its parameters. A parameter belongs to the first group that matches.
Groups = Mapping[str, Sequence[str]]
# The endings of the two parameters that stand for a quantised weight.
CODES, SCALES = "_codes", "_scales"


def plain_name(name: str) -> str:
    """A parameter's name as it was before peft wrapped its layer."""
    return name.replace("base_layer.", "")


def matches(name: str, pattern: str) -> bool:
    """Whether the name contains the pattern, in which * and ? are wildcards."""
    return fnmatchcase(plain_name(name), f"*{pattern}*")


def group_of(name: str, groups: Groups) -> str:
    for group, patterns in groups.items():
        if any(matches(name, pattern) for pattern in patterns):
            return group
    raise LookupError(f"the parameter {name} is in none of the groups {', '.join(groups)}")


def freeze_groups(model: nn.Module, groups: Groups, frozen: Collection[str]) -> None:
    """Freezes the named groups and lets the others train."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(group_of(name, groups) not in frozen)


def apply_patterns(model: nn.Module, freeze: Sequence[str] = (), train: Sequence[str] = ()) -> None:
    """Applies --freeze-part, then --train-part. A pattern that matches nothing is an error."""
    parameters = dict(model.named_parameters())
    for option, patterns, trains in (("--freeze-part", freeze, False), ("--train-part", train, True)):
        for pattern in patterns:
            found = [parameter for name, parameter in parameters.items() if matches(name, pattern)]
            if not found:
                examples = list(parameters)[:: max(1, len(parameters) // 4)]
                raise InputError(f"{option} {pattern} matches no parameter. Names look like {first_few(examples)}")
            for parameter in found:
                parameter.requires_grad_(trains)


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def set_storage_dtypes(model: nn.Module, dtype: torch.dtype) -> None:
    """Trainable weights go to fp32, since small updates would not move bf16 ones, and frozen weights to `dtype`.

    Buffers are left alone: rounding router biases or rotary frequencies changes the model.
    """
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            full_precision = parameter.requires_grad or needs_fp32(model, name)
            parameter.data = parameter.data.to(torch.float32 if full_precision else dtype)


def unquantized_parameters(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters, with a tensor on the meta device in place of each quantised weight's two."""
    return with_shapes_for_codes(model, dict(model.named_parameters()))


def with_shapes_for_codes(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    found = {}
    for name, tensor in tensors.items():
        if name.endswith(CODES):
            found[name.removesuffix(CODES)] = attrgetter(name.removesuffix(CODES))(model)
        elif name.removesuffix(SCALES) + CODES not in tensors:
            found[name] = tensor
    return found


def needs_fp32(model: nn.Module, name: str) -> bool:
    """Whether transformers keeps this weight in fp32 at any dtype, as it does for routers."""
    parts = model._keep_in_fp32_modules_strict if isinstance(model, PreTrainedModel) else None
    return any(f".{part}." in f".{name}." for part in parts or ())


def count_parameters(model: nn.Module, groups: Groups) -> dict[str, Any]:
    """The content of parameters.json."""
    by_group = {group: {"trainable": 0, "total": 0} for group in groups}
    for name, parameter in unquantized_parameters(model).items():
        counts = by_group[group_of(name, groups)]
        counts["total"] += parameter.numel()
        counts["trainable"] += parameter.numel() * parameter.requires_grad
    return {
        "trainable": sum(counts["trainable"] for counts in by_group.values()),
        "total": sum(counts["total"] for counts in by_group.values()),
        "groups": {group: counts for group, counts in by_group.items() if counts["total"]},
    }


def parameter_table(counts: Mapping[str, Any]) -> str:
    rows = [
        (name, f"{row['trainable']:,}", f"{row['total']:,}", f"{row['trainable'] / row['total']:.2%}")
        for name, row in [*counts["groups"].items(), ("all", counts)]
    ]
    return format_table(("parameters", "trainable", "total", "share"), rows)


def has_dropout(modules: Iterable[nn.Module]) -> bool:
    """Whether any of them is random in training, frozen or not."""
    names = ("p", "drop_prob", "drop_rate", "dropout", "attention_dropout")
    rates = (getattr(module, name, 0) for module in modules for name in names)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
