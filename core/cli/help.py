"""Which flags belong to a verb: its --help, and the warning for the others."""

import argparse
import ast
import dataclasses
import inspect
import textwrap
import typing
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from tunebook.core.console import log
from tunebook.core.settings import ANY_VERB, RunConfig, UsedBy, flag

RECIPE_GROUP = "this recipe", ANY_VERB
TYPE_NAMES = {int: "N", float: "NUMBER", str: "TEXT", Path: "PATH"}


def _declaring(config_type: type, name: str) -> list[type]:
    """The classes that declare a setting, the last word first."""
    return [owner for owner in config_type.__mro__ if name in inspect.get_annotations(owner)]


def _group(config_type: type, name: str) -> tuple[str, UsedBy]:
    owners = [owner for owner in _declaring(config_type, name) if "GROUP" in vars(owner)]
    return vars(owners[-1])["GROUP"] if owners else RECIPE_GROUP


def uses(config_type: type[RunConfig], verb: str, name: str) -> bool:
    verb = config_type.OWN_VERBS.get(verb, verb)
    types = [inspect.get_annotations(owner, eval_str=True)[name] for owner in _declaring(config_type, name)]
    marks = [mark for kind in types for mark in getattr(kind, "__metadata__", ()) if isinstance(mark, UsedBy)]
    return verb not in ANY_VERB.verbs or verb in [*marks, _group(config_type, name)[1]][0].verbs


def warn_of_ignored_flags(config_type: type[RunConfig], verb: str, argv: Sequence[str]) -> None:
    """Config files are not judged, since one file serves all verbs."""
    names = {field.name for field in dataclasses.fields(config_type)}
    ignored = []
    for given in dict.fromkeys(word.partition("=")[0] for word in argv if word.startswith("--")):
        name = given[2:].partition(".")[0].replace("-", "_")
        name = name if name in names else name.removeprefix("no_")
        if name in names and not uses(config_type, verb, name):
            ignored.append(given)
    if ignored:
        log.warning("`%s` does not use %s", verb, ", ".join(ignored))


def format_help(config_type: type[RunConfig], verbs: Sequence[str], verb: str, recipe: str) -> str:
    parser = argparse.ArgumentParser(
        usage=f"{recipe} {verb} [flags]".replace("%", "%%"),
        description=f"The verbs are {', '.join(verbs)}; `VERB --help` lists the flags of each. "
        f"The default is {verbs[0]}, which with no flags runs a demo.",
        add_help=False,
    )
    groups: dict[str, Any] = {}
    for field in dataclasses.fields(config_type):
        if uses(config_type, verb, field.name):
            heading = _group(config_type, field.name)[0]
            groups[heading] = groups.get(heading) or parser.add_argument_group(heading)
            for flags, options in _arguments(config_type, field):
                groups[heading].add_argument(*flags, **options)
    return parser.format_help()


def _arguments(owner: type, field: dataclasses.Field[Any], prefix: str = "") -> Iterator[tuple[list[str], Any]]:
    kind, name = typing.get_type_hints(owner)[field.name], prefix + field.name
    text = next(filter(None, (_docstrings(each).get(field.name) for each in _declaring(owner, field.name))), "")
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        for inner in dataclasses.fields(kind):
            yield from _arguments(kind, inner, f"{name}.")
        return
    if field.default not in (None, (), dataclasses.MISSING):
        text += f" Default: {('on' if field.default else 'off') if kind is bool else field.default}."
    options = {"action": "store_true"} if kind is bool else {"metavar": _type_name(kind)}
    flags = [flag(name), flag(f"{prefix}no_{field.name}")] if kind is bool else [flag(name)]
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
