"""Which files of a folder are its model's own. Anything else may lie beside them, such as the training data."""

import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from tunebook.core.errors import InputError
from tunebook.core.files import is_inside

ARGS_FILE = "args.json"
UNFINISHED = "unfinished"  # in an export's args.json, while its files are being replaced
TEMPLATES_FOLDER = "additional_chat_templates"  # the one folder inside a model's
# The two forms of "tuned weights alone": the file that describes them, and the file that holds them.
PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")
TUNED_FILES = ("tuning.json", "tuned.safetensors")
CONFIG_FILES = ("config.json", "generation_config.json", "configuration.json")  # The last is ModelScope's.
LICENCE_FILE = re.compile(r"(LICEN[CS]E|NOTICE)([-_][A-Z]+)?(\.txt|\.md)?")
PROCESSOR_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "entity_vocab.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "*.tiktoken"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("chat_template.jinja", "chat_template.json", f"{TEMPLATES_FOLDER}/*.jinja"),
)
# As a config's `auto_map` names a class, and as such a module imports its neighbours.
NAMED_MODULE = re.compile(rb'"(\w+)\.\w+"')
IMPORTED_MODULE = re.compile(rb"^\s*from\s+\.\s*(?:import\s+)?(\w+)", re.MULTILINE)
AUTO_MAP = re.compile(rb'"auto_map"\s*:\s*\{[^}]*')


def processor_files(folder: Path) -> list[Path]:
    """The tokenizer's, the templates, and the settings of the image and video processors."""
    return [path for pattern in PROCESSOR_FILES for path in sorted(folder.glob(pattern)) if path.is_file()]


def config_files(folder: Path) -> list[Path]:
    """With the licence."""
    files = [
        path for path in sorted(folder.glob("*")) if path.name in CONFIG_FILES or LICENCE_FILE.fullmatch(path.name)
    ]
    return [*filter(Path.is_file, files)]


def code_files(folder: Path) -> list[Path]:
    """The modules that its configs name, and those that they import. Other libraries run them; tunebook never does."""
    configs = (path for path in (*config_files(folder), *processor_files(folder)) if path.name.endswith("config.json"))
    maps = [found for path in configs for found in AUTO_MAP.findall(path.read_bytes())]
    names, files = [name for own in maps for name in NAMED_MODULE.findall(own)], list[Path]()
    while names:
        if (path := folder / f"{names.pop().decode()}.py").is_file() and path not in files:
            files.append(path)
            names += IMPORTED_MODULE.findall(path.read_bytes())
    return files


def is_model_file(name: str) -> bool:
    """Whether an export's file of this name holds or describes weights."""
    shards = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    return bool(re.fullmatch(shards, name)) or name in ("config.json", *PEFT_FILES, *TUNED_FILES)


def loading_order(name: str) -> int:
    """No library loads a model folder without its config, so that comes after the other files, and goes before them."""
    return {"config.json": 1, PEFT_FILES[0]: 1, TUNED_FILES[0]: 1, ARGS_FILE: 2}.get(name.rpartition("/")[2], 0)


def copy_side_files(source: Path, folder: Path, extra: Sequence[str] = ()) -> None:
    """Copies the model's own configs, tokenizer files, templates, code and licences, and the named `extra` entries."""
    if absent := [name for name in extra if not (source / name).exists()]:
        raise InputError(f"{source} has no {', '.join(absent)} to copy")
    copy_model_files(source, source, folder)
    _copy((path for name in extra for path in (source / name, *(source / name).rglob("*"))), source, folder)


def copy_model_files(base: Path | None, processor: Path, folder: Path) -> None:
    """The base's own side files, with the tokenizer and processor files of `processor`. An adapter has no `base`."""
    _copy(processor_files(processor), processor, folder)
    if base:
        _copy(code_files(processor), processor, folder)
        _copy([*config_files(base), *code_files(base)], base, folder)


def _copy(paths: Iterable[Path], source: Path, folder: Path) -> None:
    """Content only: a source may be read-only, and made of links."""
    for path in filter(Path.is_file, paths):
        target = path.resolve()
        # A hub's cache keeps its files in blobs/, and a folder may be put together from other models' files.
        if not (is_inside(source, path) or target.parent.name == "blobs" or target.name == path.name):
            raise InputError(f"{path} is a link to {target}, which an export would publish. Put the real file there")
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
