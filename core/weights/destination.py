"""Puts an export into its folder. It replaces an earlier export's files, and leaves all others where they are."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError, first_few
from tunebook.core.files import flush_to_disk, is_inside, new_folder, partial_path, require_inside, write_json
from tunebook.core.results import remove_results
from tunebook.core.sources.run_files import ARGS_FILE, UNFINISHED, is_model_file, is_run, loading_order, read_versioned
from tunebook.core.weights.card import remove_card
from tunebook.core.weights.exported import have_same_weights

STEP_KEYS = ("steps_done", "exported_step")


@contextmanager
def export_folder(folder: Path, args: Mapping[str, Any] | None) -> Iterator[Path]:
    """Yields a hidden folder to fill. `args` becomes args.json. Those of a run get the list of the export's files."""
    is_new = not folder.exists()
    with new_folder(folder) if is_new else _scratch_in(folder) as partial:
        yield partial
        names = sorted(path.relative_to(partial).as_posix() for path in partial.rglob("*") if path.is_file())
        earlier = read_versioned(folder / ARGS_FILE) if (folder / ARGS_FILE).is_file() else {}
        if (
            folder.name == "export"
            and is_run(folder.parent)
            and _are_other_weights(folder, earlier, partial, args or {})
        ):
            remove_scores(folder.parent)
        if args is not None:
            write_json(partial / ARGS_FILE, {**args, "files": names} if "settings" in args else args)
        if not is_new:
            _move_in(partial, folder, names, earlier)


def _are_other_weights(folder: Path, earlier: Mapping[str, Any], partial: Path, args: Mapping[str, Any]) -> bool:
    if UNFINISHED in earlier:
        return False  # The command that was cut short has seen to it.
    if any(earlier.get(key) != args.get(key) for key in STEP_KEYS):
        return True
    with suppress(InputError):  # The earlier ones may be damaged.
        return not have_same_weights(folder, partial)
    return True


def remove_scores(run: Path) -> None:
    remove_results(run, read_versioned(run / ARGS_FILE).get("result_files", ()))
    (run / "report.html").unlink(missing_ok=True)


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


def _move_in(partial: Path, folder: Path, names: list[str], earlier: dict[str, Any]) -> None:
    """Until the last move, the folder has no config and its args.json says that it is unfinished."""
    # Without a list, as in version 0.1.0, the model's own files and those that are written again are ours.
    ours = set(
        ("settings" in earlier and earlier.get("files"))
        or [*names, *(path.name for path in folder.iterdir() if is_model_file(path.name))]
    )
    if foreign := [name for name in names if name not in ours and (folder / name).exists()]:
        raise InputError(f"{folder} holds {first_few(foreign)}, which tunebook did not write. Move it, and try again")
    require_inside(folder, *((folder / name).parent for name in names))
    ours = {
        name for name in ours if is_inside(folder, (folder / name).parent)
    }  # The list is data, and may name anything.
    for path in partial.rglob("*"):
        flush_to_disk(path)
    remove_card(folder)
    has_args = (partial / ARGS_FILE).exists()
    if has_args:
        unfinished = {"steps_done": -1, UNFINISHED: True, "files": sorted({*ours, *names})}
        write_json(folder / ARGS_FILE, read_versioned(partial / ARGS_FILE) | unfinished)
    for name in sorted(ours, key=loading_order, reverse=True):
        (folder / name).unlink(missing_ok=True)
    for name in [*sorted(names, key=loading_order), *[ARGS_FILE] * has_args]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (partial / name).replace(folder / name)
    if not has_args and "settings" in earlier:
        (folder / ARGS_FILE).unlink()
    flush_to_disk(folder)
