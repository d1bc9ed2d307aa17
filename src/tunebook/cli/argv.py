"""A command line's flags with their values, before tyro sees them."""

from collections.abc import Iterator, Sequence

# Each takes several values, and may be repeated. The config has the first by this name, the rest by the other.
SEVERAL_PATHS = {"data_path": "more_data_paths", "eval_data_path": "more_eval_data_paths"}


def _flags(argv: Sequence[str]) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each flag's setting, its values, and its own words."""
    starts = [number for number, word in enumerate(argv) if word.startswith("--") or number == 0]
    for start, end in zip(starts, [*starts[1:], len(argv)], strict=False):
        name, equals, attached = argv[start].partition("=")
        setting = name[2:].replace("-", "_") if name.startswith("--") else ""
        yield setting, [*[attached] * bool(equals), *argv[start + 1 : end]], [*argv[start:end]]


def given_values(argv: Sequence[str]) -> dict[str, list[list[str]]]:
    """By setting, the values of each time that it is given. A switch's value is its own spelling."""
    found: dict[str, list[list[str]]] = {}
    for name, values, words in _flags(argv):
        if name:
            found.setdefault(name if values else name.removeprefix("no_"), []).append(
                values or [words[0].replace("_", "-")]
            )
    return found


def without(argv: Sequence[str], setting: str) -> list[str]:
    return [word for name, _, words in _flags(argv) if name != setting for word in words]


def with_paths_joined(argv: Sequence[str]) -> list[str]:
    kept, paths = [], {name: list[str]() for name in SEVERAL_PATHS}
    for name, values, words in _flags(argv):
        if name in paths and values:
            paths[name] += values
        else:
            kept += words
    for name, values in paths.items():
        if values:
            first, *more = dict.fromkeys(values)
            kept += [f"--{name}={first}", f"--{SEVERAL_PATHS[name]}", *more]
    return kept
