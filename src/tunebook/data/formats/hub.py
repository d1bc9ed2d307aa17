"""Hugging Face data sets, on the hub or in a local copy: `hf://owner/name:subset:split`, with both optional."""

import re
from pathlib import Path
from typing import Any

import yaml

from tunebook.core.errors import InputError, first_few
from tunebook.data.formats.text import read_text
from tunebook.data.formats.workbooks import file_and_sheets
from tunebook.data.splits import SPLIT_WORDS, FindParts, Part, find_parts, split_of
from tunebook.settings.common import HUB_PREFIX

CARD = "README.md"


def data_set_parts(given: Path, find_own: FindParts) -> list[Part] | None:
    """None if `given` is an ordinary path. A split that it names is all that is returned, as a part without a split."""
    if file_and_sheets(given)[1]:
        return [Part(given)]
    place, *choices = [str(given)] if given.exists() else re.split(r":(?!/)", str(given))
    is_remote = place.startswith(HUB_PREFIX)
    repository = place.removeprefix(HUB_PREFIX).removeprefix("datasets/")
    folder = _download(repository, [CARD]) if is_remote else Path(place)
    subsets = _subsets(folder) if folder.is_dir() else {}
    if not (is_remote or subsets or (choices and folder.is_dir())):
        return None
    if len(choices) > 2:
        raise InputError(f"{given}: a data set is named as NAME:SUBSET:SPLIT")
    if len(choices) == 1 and (choices[0] not in subsets if subsets else choices[0].lower() in SPLIT_WORDS):
        choices.insert(0, "")
    subset, split = [*choices, "", ""][:2]

    if subsets:
        patterns = _choose(given, "split", _choose(given, "subset", subsets, subset or _default(given, subsets)), split)
        patterns = {split: patterns} if split else patterns
        if is_remote:
            wanted = [pattern for each in patterns.values() for pattern in each]
            _download(repository, [pattern.replace("**/", "*").replace("**", "*") for pattern in wanted])
        parts = [
            Part(part.path, _known(name) or part.split)
            for name in patterns
            for part in _files(given, folder, patterns[name], find_own)
        ]
    else:
        root = (_download(repository, [f"{subset}/*"] if subset else None) if is_remote else folder) / subset
        parts = find_parts(root, find_own)
        parts = [part for part in parts if not split or part.split == _known(split)]
        if not parts:
            raise InputError(f"{given}: it has no split {split}")
    return [Part(part.path) for part in parts] if split else parts


def _known(split: str) -> str:
    return split_of(split) or split


def _download(repository: str, patterns: list[str] | None) -> Path:
    from huggingface_hub import snapshot_download

    name, _, revision = repository.partition("@")
    try:
        return Path(snapshot_download(name, repo_type="dataset", revision=revision or None, allow_patterns=patterns))
    except Exception as error:  # The hub's client raises the errors of several libraries.
        raise InputError(f"the hub did not serve the data set {name}: {str(error).strip().splitlines()[0]}") from None


def _subsets(folder: Path) -> dict[str, dict[str, list[str]]]:
    """The patterns of each split of each subset, from the card's header. The default subset comes under "" too."""
    header = re.match(r"\s*---\n(.*?)\n---", read_text(folder / CARD), re.DOTALL) if (folder / CARD).is_file() else None
    found = {}
    try:
        for config in (yaml.safe_load(header[1]) or {}).get("configs", ()) if header else ():
            prefix, splits = f"{config['data_dir']}/" if config.get("data_dir") else "", dict[str, list[str]]()
            for entry in _listed(config.get("data_files", "*")):
                split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("", entry)
                splits.setdefault(str(split), []).extend(prefix + path for path in _listed(paths))
            found[str(config["config_name"])] = splits
            if config.get("default"):
                found[""] = splits
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / CARD}: its `configs` cannot be read ({error!r})") from None
    return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _default(given: Path, subsets: dict[str, Any]) -> str:
    if "" in subsets:
        return next(name for name in subsets if name and subsets[name] is subsets[""])
    if "default" not in subsets and len(subsets) > 1:
        raise InputError(f"{given} has the subsets {first_few([*subsets], 20)}. Name one, as in {given}:{min(subsets)}")
    return "default" if "default" in subsets else min(subsets)


def _choose(given: Path, kind: str, options: dict[str, Any], name: str) -> Any:
    if name and name not in options:
        raise InputError(f"{given}: it has no {kind} {name}, but {first_few([each for each in options if each], 20)}")
    return options[name] if name else options


def _files(given: Path, folder: Path, patterns: list[str], find_own: FindParts) -> list[Part]:
    """A pattern that takes in a whole folder of images stands for that folder."""
    found: list[Part] = []
    for pattern in patterns:
        parent, _, last = pattern.rpartition("/")
        if last in ("*", "**") and (folder / parent).is_dir():
            found += find_parts(folder / parent, find_own)
        else:
            found += [Part(path, split_of(path.name)) for path in sorted(folder.glob(pattern)) if path.is_file()]
    if not found:
        raise InputError(f"{given}: no file matches {first_few(patterns)}, which its {CARD} names")
    return found
