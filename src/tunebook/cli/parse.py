"""Turns a command line, and the YAML files behind it, into a verb and a config."""

import dataclasses
import difflib
import re
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import tyro
import yaml

from tunebook.cli.argv import with_paths_joined
from tunebook.cli.help import format_help
from tunebook.core.errors import InputError
from tunebook.settings.common import RunConfig
from tunebook.settings.marks import flag, is_switch
from tunebook.sources.models import TINY

C = TypeVar("C", bound=RunConfig)

Layer = dict[str, Any]

LENGTHS = ("train_iters", "epochs")  # one choice, so a later layer's replaces an earlier one's


@dataclasses.dataclass(frozen=True)
class Command(Generic[C]):
    verb: str
    config: C
    given: frozenset[str]  # the settings that a flag or a config file names. Stored ones never replace them.


def parse(config_type: type[C], verbs: Sequence[str], argv: Sequence[str], folder: Path) -> Command[C]:
    """Later layers win: the demo preset, --config, the flags."""
    verb, flags = _split_verb(verbs, argv)

    if {"-h", "--help", "--help-all"} & {*flags}:
        print(format_help(config_type, verbs, verb, folder.name, shows_all="--help-all" in flags))
        raise SystemExit(0)

    def build(*layers: Layer) -> C:
        arguments = with_paths_joined(_to_flags(config_type, _merge(layers, flags))) + with_paths_joined(flags)
        # tyro wants a value for a switch that may also be left open.
        for name in (name for name, kind in typing.get_type_hints(config_type).items() if kind == bool | None):
            spelled = {flag(name): f"{flag(name)}=True", flag(f"no_{name}"): f"{flag(name)}=False"}
            arguments = [spelled.get(word.replace("_", "-"), word) for word in arguments]
        return tyro.cli(config_type, args=arguments, prog=f"{folder.name} {verb}")

    config_file = _flag_value(flags, "--config")
    from_file = _read_yaml(_find_config(config_file, folder), config_type) if config_file else {}
    config = build(from_file)

    demo_file = folder / "configs" / "demo.yaml"
    demo = _read_yaml(demo_file, config_type) if verb == "train" and demo_file.is_file() else {}
    is_demo = bool(demo) and not config.has_data and config.load in (None, TINY, demo.get("load"))
    is_demo &= config.checkpoint_url is None
    if is_demo:
        config = build(demo, from_file)
    if config.checkpoint_url and _flag_value(flags, "--load") is None and config.load in config.USUAL_CHECKPOINTS:
        config = dataclasses.replace(config, load=None)  # The URL stands in for a preset's hub id.

    if verb == "train" and not is_demo and not config.has_data:
        raise InputError(
            "--load needs --data-path. Give neither to run the demo" if demo else "give --load and --data-path"
        )
    if config.save is None and verb not in ("export", "plan"):
        suffix = "-demo" if is_demo else "" if verb == "train" else f"-{verb}"
        config = dataclasses.replace(config, save=Path("runs") / f"{folder.name}{suffix}")
    named = [word[2:].partition("=")[0].partition(".")[0].replace("-", "_") for word in flags if word.startswith("--")]
    given = {*named, *(name.removeprefix("no_") for name in named), *from_file, *(demo if is_demo else ())}
    return Command(verb, config, frozenset(given | {*LENGTHS} if given & {*LENGTHS} else given))


def _split_verb(verbs: Sequence[str], argv: Sequence[str]) -> tuple[str, list[str]]:
    if not argv or argv[0].startswith("-"):
        return verbs[0], list(argv)
    if argv[0] not in verbs:
        raise InputError(f"unknown verb {argv[0]}; this recipe has {', '.join(verbs)}")
    return argv[0], list(argv[1:])


def _flag_value(flags: list[str], name: str) -> str | None:
    value = None
    for argument, following in zip(flags, [*flags[1:], None], strict=False):
        given, equals, attached = argument.partition("=")
        if given.replace("_", "-") == name:
            value = attached if equals else following
    return value


def _find_config(name: str, folder: Path) -> Path:
    """A file of the caller's, else one of the recipe's presets: `configs/lora.yaml`, or just `lora`."""
    for path in (Path(name), folder / name, folder / "configs" / f"{name}.yaml"):
        if path.is_file():
            return path
    presets = ", ".join(sorted(path.stem for path in folder.glob("configs/*.yaml")))
    raise InputError(f"--config {name}: no such file. The presets are {presets}")


class _FlagLoader(yaml.SafeLoader):
    """Leaves each value as it would be on the command line. YAML would read 010 as 8, and 2026_12_25 as a number."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_word = isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")
        return node.value if is_word else super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value).replace("-", "_") for key, _ in node.value]
        if repeated := {key for key in keys if keys.count(key) > 1}:
            raise yaml.YAMLError(f"{', '.join(sorted(repeated))} is set twice")
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path, config_type: type[RunConfig]) -> Layer:
    try:
        data = path.read_bytes()
        # JSON is YAML, unless it is indented with tabs.
        content = yaml.load(re.sub(rb"(?m)^\t+", b" ", data) if path.suffix == ".json" else data, _FlagLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected `name: value` lines")
    return _checked(config_type.settings_in(content, path), config_type, path)


def as_flags(config_type: type[RunConfig], settings: Mapping[str, Any], caller: str) -> list[str]:
    """Keyword arguments mean what the lines of a config file mean."""
    values = {name: [*value] if isinstance(value, tuple) else value for name, value in settings.items()}
    config_file, types = values.pop("config", None), typing.get_type_hints(config_type)
    for name in [name for name in values.keys() & types.keys() if values[name] is None]:
        if type(None) not in typing.get_args(types[name]):
            del values[name]  # It has no such value, so None asks for its default.
    return [f"--config={config_file}"] * bool(config_file) + _to_flags(
        config_type, _checked(values, config_type, caller)
    )


def _checked(content: Mapping[Any, Any], config_type: type[RunConfig], path: object) -> Layer:
    types = typing.get_type_hints(config_type)
    names = [field.name for field in dataclasses.fields(config_type) if field.name != "config"]
    settings = {}
    for key, value in content.items():
        name = str(key).replace("-", "_")
        negated = name not in names and is_switch(types.get(name.removeprefix("no_")))
        name = name.removeprefix("no_") if negated else name
        if name not in names:
            close = difflib.get_close_matches(name, names, n=1)
            raise InputError(f"{path}: unknown key {key}" + (f"; did you mean {close[0]}?" if close else ""))
        if value is None and type(None) in typing.get_args(types[name]) and is_switch(types[name]):
            continue
        if is_switch(types[name]):
            if str(value).lower() not in _FlagLoader.bool_values:
                raise InputError(f"{path}: {key} must be true or false, not {value!r}")
            value = _FlagLoader.bool_values[str(value).lower()]
        settings[name] = not value if negated else value
    return settings


def _merge(layers: Sequence[Layer], flags: list[str]) -> Layer:
    merged: Layer = {}
    for layer in layers:
        if any(name in layer for name in LENGTHS):
            merged = {name: value for name, value in merged.items() if name not in LENGTHS}
        merged |= layer
    if any(_flag_value(flags, flag(name)) for name in LENGTHS):
        merged = {name: value for name, value in merged.items() if name not in LENGTHS}
    return merged


def _to_flags(config_type: type, settings: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Settings pass through tyro as flags, because it does not validate defaults."""
    types = typing.get_type_hints(config_type)
    flags = []
    for key, value in settings.items():
        name = str(key).replace("-", "_")
        if name not in types:
            raise InputError(f"unknown key {prefix}{key}; the known ones are {', '.join(types)}")
        kind = types[name]
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            if value and not isinstance(value, dict):
                raise InputError(f"{prefix}{key} takes the keys {', '.join(typing.get_type_hints(kind))}, not {value}")
            flags += _to_flags(kind, value or {}, f"{prefix}{name}.")
        elif is_switch(kind):
            is_on = _FlagLoader.bool_values.get(str(value).lower())
            flags.append(flag(prefix + (name if is_on else f"no_{name}")))
        elif isinstance(value, list):
            flags += [flag(prefix + name), *map(_with_home, value)]
        elif typing.get_origin(kind) is tuple and (value is None or Path not in typing.get_args(kind)):
            flags += [flag(prefix + name), *str(value or "").split()]
        else:
            flags.append(f"{flag(prefix + name)}={_with_home(value)}")
    return flags


def _with_home(value: object) -> str:
    return str(Path(value).expanduser() if isinstance(value, str) and value.startswith("~/") else value)
