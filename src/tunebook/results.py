"""Writes scores and predictions into a folder that may hold other files. A hidden record says which are ours."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tunebook.core.errors import InputError, first_few
from tunebook.core.files import (
    file_digest,
    flush_to_disk,
    free_partial_path,
    is_inside,
    partial_path,
    read_json,
    write_json,
)

RECORD_FILE = ".tunebook-results"
SCORES_FILE, PREDICTIONS_FILE = "eval.json", "predictions.jsonl"
SAMPLES_FILE, DOUBTS_FILE = "sample_scores.json", "doubtful_labels.jsonl"
EVALUATION_FILES = (SCORES_FILE, PREDICTIONS_FILE, SAMPLES_FILE, DOUBTS_FILE)
REVIEW_FILE, ACCEPTED_FILE = "review.html", "accepted.jsonl"
INTERVALS_KEY = "intervals"


def _recorded(folder: Path) -> dict[str, list[str]] | None:
    """The digests that each of our files may have."""
    return dict(read_json(folder / RECORD_FILE)["files"]) if (folder / RECORD_FILE).is_file() else None


def _predates_record(folder: Path) -> bool:
    """Early runs kept none, and none is uploaded. Such results are known by their form."""
    with (
        suppress(OSError, ValueError, TypeError, AttributeError, InputError),
        (folder / PREDICTIONS_FILE).open("rb") as file,
    ):
        scores = read_json(folder / SCORES_FILE) if (folder / SCORES_FILE).exists() else {}
        are_scores = all(isinstance(scores[name], int | float | None) for name in scores.keys() - {INTERVALS_KEY})
        return are_scores and list(json.loads(file.readline()))[:3] == ["id", "prediction", "reference"]
    return False


def own_results(folder: Path, names: Iterable[str] = ()) -> set[str]:
    """The files here that are still as we wrote them. `names` are those to consider where there is no record."""
    recorded = _recorded(folder)
    if recorded is None:
        names = {*names, *EVALUATION_FILES} if _predates_record(folder) else ()
        return {name for name in names if _is_file_in(folder, name)}
    return {name for name in recorded if _is_file_in(folder, name) and file_digest(folder / name) in recorded[name]}


def _is_file_in(folder: Path, name: str) -> bool:
    """A record is data, and may name any place."""
    return is_inside(folder, (folder / name).parent) and (folder / name).is_file()


def require_free(folder: Path, names: Iterable[str]) -> None:
    present = {name for name in names if (folder / name).exists() or (folder / name).is_symlink()}
    if foreign := sorted(present - own_results(folder, present)):
        raise InputError(
            f"{folder} holds {first_few(foreign)}, which tunebook did not write or which has been edited since. "
            "Move it, or name another --save"
        )


def write_results(folder: Path, texts: Mapping[str, bytes | str | Iterable[str]]) -> None:
    """A text may come in pieces."""
    require_free(folder, texts)
    files = {name: [file_digest(folder / name)] for name in own_results(folder, texts)}
    for name, text in texts.items():
        with free_partial_path(folder / name).open("wb") as file:
            for piece in [text] if isinstance(text, str | bytes) else text:
                file.write(piece if isinstance(piece, bytes) else piece.encode(errors="backslashreplace"))
        flush_to_disk(partial_path(folder / name))
        files.setdefault(name, []).append(file_digest(partial_path(folder / name)))
    # First, so that after a kill the old files and the new are both ours.
    write_json(folder / RECORD_FILE, {"format_version": 1, "files": files})
    for name in texts:
        partial_path(folder / name).replace(folder / name)


def remove_results(folder: Path, names: Iterable[str] = ()) -> None:
    """The predictions go last: they vouch for the others where there is no record."""
    for name in sorted(own_results(folder, names), key=lambda name: name == PREDICTIONS_FILE):
        (folder / name).unlink()
