"""Puts a model into its folder. It replaces an earlier model's files, and leaves all others where they are."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError, first_few
from tunebook.core.files import (
    flush_to_disk,
    is_inside,
    new_folder,
    partial_path,
    read_versioned,
    require_inside,
    write_json,
)
from tunebook.core.model_files import ARGS_FILE, UNFINISHED, is_model_file, loading_order


@contextmanager
def replacing_model_in(
    folder: Path, args: Mapping[str, Any] | None, before_change: Callable[[Path], None] = lambda partial: None
) -> Iterator[Path]:
    """Yields a hidden folder to fill, which `before_change` gets once nothing stands in its way.

    `args` becomes args.json. Those with `settings` get the list of the model's files.
    """
    is_new = not folder.exists()
    with new_folder(folder) if is_new else _scratch_in(folder) as partial:
        yield partial
        names = sorted(path.relative_to(partial).as_posix() for path in partial.rglob("*") if path.is_file())
        earlier = read_versioned(folder / ARGS_FILE) if (folder / ARGS_FILE).is_file() else {}
        ours = set() if is_new else _files_to_replace(folder, names, earlier)
        if args is not None:
            write_json(partial / ARGS_FILE, {**args, "files": names} if "settings" in args else args)
        before_change(partial)
        if not is_new:
            _move_in(partial, folder, names, ours)
            if args is None and "settings" in earlier:
                (folder / ARGS_FILE).unlink()
            flush_to_disk(folder)


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """Inside, since the folder may be a link to another disk."""
    partial = partial_path(folder / "export")
    require_inside(folder, partial)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _files_to_replace(folder: Path, names: list[str], earlier: dict[str, Any]) -> set[str]:
    """Without a list of them, the model's own files and those that are written again are ours."""
    ours = set(
        ("settings" in earlier and earlier.get("files"))
        or [*names, *(path.name for path in folder.iterdir() if is_model_file(path.name))]
    )
    if foreign := [name for name in names if name not in ours and (folder / name).exists()]:
        raise InputError(f"{folder} holds {first_few(foreign)}, which tunebook did not write. Move it, and try again")
    require_inside(folder, *((folder / name).parent for name in names))
    # The list is data, and may name anything.
    return {name for name in ours if is_inside(folder, (folder / name).parent)}


def _move_in(partial: Path, folder: Path, names: list[str], ours: set[str]) -> None:
    """Until the last move, the folder has no config and its args.json says that it is unfinished."""
    for path in partial.rglob("*"):
        flush_to_disk(path)
    has_args = (partial / ARGS_FILE).exists()
    if has_args:
        unfinished = {"steps_done": -1, UNFINISHED: True, "files": sorted({*ours, *names})}
        write_json(folder / ARGS_FILE, read_versioned(partial / ARGS_FILE) | unfinished)
    for name in sorted(ours, key=loading_order, reverse=True):
        (folder / name).unlink(missing_ok=True)
    for name in [*sorted(names, key=loading_order), *[ARGS_FILE] * has_args]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (partial / name).replace(folder / name)
