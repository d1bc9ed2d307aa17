"""Which flags belong to a verb: its --help, and the warning for the others."""

import argparse
import ast
import dataclasses
import inspect
import textwrap
import typing
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from tunebook.cli.argv import SEVERAL_PATHS, given_values
from tunebook.core.errors import log
from tunebook.settings.common import RunConfig
from tunebook.settings.marks import COMMON, declaring, flag, group_of, is_switch, marks_of, uses

TYPE_NAMES = {int: "N", float: "NUMBER", str: "TEXT", Path: "PATH"}


def ignored_flags(
    config_type: type[RunConfig], verb: str, argv: Sequence[str], idle: Collection[str] = ()
) -> list[str]:
    """Config files are not judged, since one file serves all verbs."""
    names = {field.name for field in dataclasses.fields(config_type)}
    ignored = []
    for given in dict.fromkeys(word.partition("=")[0] for word in argv if word.startswith("--")):
        name = given[2:].partition(".")[0].replace("-", "_")
        name = name if name in names else name.removeprefix("no_")
        if name in idle or (name in names and not uses(config_type, verb, name)):
            ignored.append(given)
    return ignored


def warn_of_ignored_flags(config: RunConfig, verb: str, argv: Sequence[str]) -> None:
    if ignored := ignored_flags(type(config), verb, argv, config.idle_in(verb)):
        log.warning("`%s` does not use %s", verb, ", ".join(ignored))
    for name, values in given_values(argv).items():
        if name not in SEVERAL_PATHS and len({tuple(each) for each in values}) > 1:
            last = " ".join(values[-1])
            log.warning(
                "%s is given %d times, and only the last counts: %s",
                flag(name),
                len(values),
                "***" if name.endswith("_command") else last,
            )


def format_help(config_type: type[RunConfig], verbs: Sequence[str], verb: str, recipe: str, *, shows_all: bool) -> str:
    own = [each for each in dataclasses.fields(config_type) if uses(config_type, verb, each.name)]
    own = [each for each in own if not each.name.startswith("more_")]
    idle = config_type.idle_by_default(verb)
    shown = [
        each for each in own if shows_all or (COMMON in marks_of(config_type, each.name) and each.name not in idle)
    ]
    parser = argparse.ArgumentParser(
        usage=f"{recipe} {verb} [flags]".replace("%", "%%"),
        description=f"The verbs are {', '.join(verbs)}; `VERB --help` lists the flags of each. "
        f"The default is {verbs[0]}, which with no flags runs a demo.",
        epilog=f"--help-all also lists the other {len(own) - len(shown)} flags." if shown != own else None,
        add_help=False,
    )
    groups: dict[str, Any] = {}
    for field in shown:
        heading = group_of(config_type, field.name)[0]
        groups[heading] = groups.get(heading) or parser.add_argument_group(heading)
        for flags, options in _arguments(config_type, field):
            groups[heading].add_argument(*flags, **options)
    return parser.format_help()


def _arguments(owner: type, field: dataclasses.Field[Any], prefix: str = "") -> Iterator[tuple[list[str], Any]]:
    kind, name = typing.get_type_hints(owner)[field.name], prefix + field.name
    text = next(filter(None, (_docstrings(each).get(field.name) for each in declaring(owner, field.name))), "")
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        for inner in dataclasses.fields(kind):
            yield from _arguments(kind, inner, f"{name}.")
        return
    if field.default not in (None, (), dataclasses.MISSING):
        text += f" Default: {('on' if field.default else 'off') if is_switch(kind) else field.default}."
    options = (
        {"action": "store_true"}
        if is_switch(kind)
        else {"metavar": _type_name(kind) + " ..." * name.endswith("data_path")}
    )
    flags = [flag(name), flag(f"{prefix}no_{field.name}")] if is_switch(kind) else [flag(name)]
    yield flags, options | {"help": text.replace("%", "%%")}


def _type_name(kind: Any) -> str:
    members = [member for member in typing.get_args(kind) if member not in (type(None), ...)]
    if typing.get_origin(kind) is Literal:
        return "|".join(map(str, members))
    if typing.get_origin(kind) is tuple:
        return f"{_type_name(members[0])} ..."
    return "|".join(map(_type_name, members)) or TYPE_NAMES.get(kind, "VALUE")


@cache
def _docstrings(owner: type) -> dict[str, str]:
    """Python does not keep the string below a field, so it is read from the source."""
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = text
    return found
