"""The settings that a folder has recorded. They are data: typed values, of a fixed set, and never flags."""

import dataclasses
import json
import re
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar

from tunebook.core.errors import InputError
from tunebook.core.model_files import ARGS_FILE
from tunebook.settings.common import ModelSettings
from tunebook.settings.marks import Affects, flag
from tunebook.sources.run_files import Args

C = TypeVar("C", bound=ModelSettings)

ROWS_KEY = "rows_used"  # by setting, the values that the training rows brought along; none if they are too many
# Runs that do not record their recipe took any URL for one with secrets, even in a prompt.
HIDDEN_PART = re.compile(r"://\*\*\*@|://\S*=\*\*\*")


def typed_settings(config_type: type, stored: Mapping[str, Any], names: Collection[str], place: object) -> Args:
    """Those of `names` that are stored, each as the type that the config declares."""
    kinds, found = typing.get_type_hints(config_type), {}
    for name in (name for name in names if name in stored):
        try:
            found[name] = _typed(stored[name], kinds[name])
        except TypeError:
            raise InputError(f"{place}: {json.dumps(stored[name]):.80} is not a value of {flag(name)}") from None
    return found


def _typed(value: Any, kind: Any) -> Any:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        return None if value is None and type(None) in members else _typed(value, members[0])
    if origin is Literal and value in members:
        return value
    if origin is tuple and isinstance(value, list):
        return tuple(_typed(each, members[0]) for each in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return kind(**{name: _typed(value.get(name), own) for name, own in typing.get_type_hints(kind).items()})
    if type(value) is kind or (type(value), kind) in ((int, float), (str, Path)):
        return kind(value)
    raise TypeError


def with_later_settings(config_type: type[ModelSettings], args: Args) -> Args:
    """`args`, with the settings that did not exist when its run began. They count as its defaults."""
    stored = args.get("settings")
    if not (isinstance(stored, dict) and stored) or "left_to_data" in stored:
        return args
    added: Args = config_type.before_recording(stored) | {"left_to_data": []}
    return (
        args | {"settings": stored | added} | ({"defaults": [*args["defaults"], *added]} if "defaults" in args else {})
    )


def is_partly_hidden(args: Args, value: object) -> bool:
    return "recipe" not in args and isinstance(value, str) and bool(HIDDEN_PART.search(value))


def as_trained(config_type: type[ModelSettings], args: Args, step: int, place: object) -> Args:
    """`args` with the settings that shaped the model's input up to `step`, whether flags or the rows gave them."""
    shaping = config_type.affecting(Affects.INPUT)
    try:
        settings, changes = dict(args.get("settings", {})), list[Args]()
        for change in reversed(args.get("changes", ())):
            undone = {name: old for name, (old, _) in change["settings"].items() if name in shaping}
            undone = undone if change["from_step"] > step else {}
            settings |= undone
            if rest := {name: both for name, both in change["settings"].items() if name not in undone}:
                changes.insert(0, change | {"settings": rest})
        used = {name: [*values] for name, values in args.get(ROWS_KEY, {}).items() if name in shaping}
    except (TypeError, ValueError, LookupError, AttributeError):
        raise InputError(f"{place} is not as tunebook wrote it") from None
    for name in shaping:
        if is_partly_hidden(args, settings.get(name)):
            used[name] = []
            del settings[name]
    settings |= {name: values[0] for name, values in used.items() if len(values) == 1}
    several = {name: values for name, values in used.items() if len(values) != 1}
    return args | {"settings": settings, "changes": changes, ROWS_KEY: several}


def with_rows_settings(config: C, rows_used: Mapping[str, Sequence[Any]]) -> C:
    """What every training row brought along is the default for other rows. Several values leave it `undecided`."""
    changes: Args = {name: values[0] for name, values in rows_used.items() if len(values) == 1}
    if several := tuple((name, _why_undecided(name, values)) for name, values in rows_used.items() if len(values) != 1):
        changes["undecided"] = several
    return dataclasses.replace(config, **changes)


def _why_undecided(name: str, values: Sequence[Any]) -> str:
    if not values:
        return f"the training rows are not known to share one value of {flag(name)}"
    listed = ", ".join(f"{json.dumps(value, ensure_ascii=False):.200}" for value in values)
    return f"the training rows have several values of {flag(name)}: {listed}"


def with_trained_settings(config: C, args: Args, names: Collection[str], place: object) -> C:
    """Takes those of `names` that `args` has. They must have been through `as_trained`."""
    config = dataclasses.replace(config, **typed_settings(type(config), args.get("settings", {}), names, place))
    return with_rows_settings(
        config, {name: values for name, values in args.get(ROWS_KEY, {}).items() if name in names}
    )


def exported_config(config_type: type[C], args: Args) -> C:
    """The config with which `predict` runs the export that gets these `args`, when it is given no flags."""
    return with_trained_settings(config_type(), args, config_type.affecting(Affects.INHERITED), ARGS_FILE)
