"""The --mention-candidates that a model was trained with. Its export carries them."""

from pathlib import Path

from tunebook import InputError, read_json
from tunebook.sources import Source

from ..inputs.entities import Candidates, read_candidates

CANDIDATES_FILE = "mention_candidates.json"
IDENTITY_KEY = "table of --mention-candidates"  # A run records their digest under it.


def trained_candidates(source: Source) -> Candidates | None:
    own = source.run_folder / "export" if source.overlays and source.run_folder else source.folder
    if (own / CANDIDATES_FILE).is_file():
        return read_candidates(own / CANDIDATES_FILE, None)
    if not (name := source.trained_with("mention_candidates")):
        return trained_candidates(source.below) if source.below else None
    # An unfinished run, or one of an earlier version, knows where the file was.
    record = own.parent / "args.json"
    settings = read_json(record).get("settings", {}) if record.is_file() else {}
    if (path := Path(settings.get("mention_candidates") or "")).name == Path(name).name and path.is_file():
        return read_candidates(path, settings.get("encoding"))
    raise InputError(
        f"{source.name} was trained with --mention-candidates {name}, and does not hold them. Give that flag again. "
        "With it, `export` writes a folder that holds them"
    )
