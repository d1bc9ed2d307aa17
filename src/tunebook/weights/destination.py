"""An export's folder. The card and the scores of the weights that it replaces go first."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from tunebook.core.destination import replacing_model_in
from tunebook.core.errors import InputError
from tunebook.core.files import read_versioned
from tunebook.core.model_files import ARGS_FILE, UNFINISHED
from tunebook.results import remove_results
from tunebook.sources.run_files import is_run
from tunebook.weights.card import remove_card
from tunebook.weights.exported import have_same_weights

STEP_KEYS = ("steps_done", "exported_step")


def export_folder(folder: Path, args: Mapping[str, Any] | None) -> AbstractContextManager[Path]:
    """Yields a hidden folder to fill. `args` becomes args.json. Those of a run get the list of the export's files."""

    def remove_outdated(partial: Path) -> None:
        if folder.name == "export" and is_run(run := folder.parent) and _are_other_weights(folder, partial, args or {}):
            remove_results(run, read_versioned(run / ARGS_FILE).get("result_files", ()))
            (run / "report.html").unlink(missing_ok=True)
        remove_card(folder)

    return replacing_model_in(folder, args, remove_outdated)


def _are_other_weights(folder: Path, partial: Path, args: Mapping[str, Any]) -> bool:
    earlier = read_versioned(folder / ARGS_FILE) if (folder / ARGS_FILE).is_file() else {}
    if UNFINISHED in earlier:
        return False  # The command that was cut short has seen to it.
    if any(earlier.get(key) != args.get(key) for key in STEP_KEYS):
        return True
    with suppress(InputError):  # The earlier ones may be damaged.
        return not have_same_weights(folder, partial)
    return True
