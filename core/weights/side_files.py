"""Copies the files of a model folder besides its weights."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from tunebook.core.errors import InputError
from tunebook.core.files import is_inside
from tunebook.core.sources.model_files import code_files, config_files, processor_files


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
