"""The files of a model folder besides its weights."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from tunebook.core.errors import InputError
from tunebook.core.sources.run_files import ARGS_FILE, PEFT_FILES, TUNED_FILES

SIDE_FILE_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
MODEL_CONFIGS = ("config.json", "generation_config.json")
SIDE_FOLDERS = ("additional_chat_templates",)
# They describe the source's weights or its run, and would be wrong beside new weights.
NOT_SIDE_FILES = ("*.index.json", ARGS_FILE, PEFT_FILES[0], TUNED_FILES[0], "trainer_state.json")


def copy_side_files(source: Path, folder: Path, extra: Sequence[str] = ()) -> None:
    """Copies configs, tokenizer files, templates, code and licences byte for byte, and the named `extra` entries."""
    if absent := [name for name in extra if not (source / name).exists()]:
        raise InputError(f"{source} has no {', '.join(absent)} to copy")
    for path in source.iterdir():
        usual = path.suffix in SIDE_FILE_SUFFIXES or path.name in SIDE_FOLDERS or path.name.startswith("LICENSE")
        if usual and not any(path.match(pattern) for pattern in NOT_SIDE_FILES):
            _copy(path, folder / path.name)
    for name in extra:
        _copy(source / name, folder / name)


def copy_model_files(base: Path, processor: Path, folder: Path) -> None:
    """The base's side files, with the tokenizer and processor files of `processor` if that is another folder."""
    copy_side_files(processor, folder)
    if processor != base:
        for name in MODEL_CONFIGS:
            (folder / name).unlink(missing_ok=True)
        for path in [*(base / name for name in MODEL_CONFIGS), *base.glob("*.py"), *base.glob("LICENSE*")]:
            _copy(path, folder / path.name)


def _copy(path: Path, destination: Path) -> None:
    """Content only: the hub's cache is made of links, and a source may be read-only."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        target = destination / file.relative_to(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
