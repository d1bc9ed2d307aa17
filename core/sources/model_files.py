"""Which files of a folder are its model's own. Anything else may lie beside them, such as the training data."""

import re
from pathlib import Path

from tunebook.core.sources.run_files import TEMPLATES_FOLDER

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
