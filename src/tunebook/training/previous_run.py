"""The run that a command would continue: in its folder, at --train-url, or in both."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from tunebook.core.files import FORMAT_VERSION, json_line, read_versioned, write_text
from tunebook.core.model_files import ARGS_FILE
from tunebook.data.pinned_rows import PinnedRows
from tunebook.hardware import ranks
from tunebook.sources.models import Source
from tunebook.sources.run_files import DATA_FILE, Args, list_checkpoints
from tunebook.training.args import require_same_run
from tunebook.training.uploads.mirror import Mirror


class PreviousRun:
    """A place with nothing saved in it holds none, and may start afresh. Every rank must call each method."""

    def __init__(self, folder: Path, mirror: Mirror | None) -> None:
        self._folder, self._mirror = folder, mirror
        self._args: dict[object, Args] = {}  # by place
        steps = ranks.on_main(lambda: [*list_checkpoints(folder)] or [0] * (folder / "export" / ARGS_FILE).exists())
        uploaded = mirror.steps() if mirror else []
        self.last_step = max([*steps, *uploaded], default=0)
        self._bucket_is_ahead = max(uploaded, default=-1) > max(steps, default=-1)
        if steps:
            self._args[folder] = ranks.on_main(lambda: read_versioned(folder / ARGS_FILE))
        if mirror and (uploaded or mirror.read_json(f"export/{ARGS_FILE}")):
            self._args[f"--train-url {mirror.bucket.url}"] = mirror.read_json(ARGS_FILE)
        self.args = [*self._args.values()][-self._bucket_is_ahead] if self._args else None

        stored = self._read_pinned_rows() if self.args else {}
        self.pinned_rows = PinnedRows(
            **{each.name: stored[each.name] for each in fields(PinnedRows) if each.name in stored}
        )
        if self.args and not stored:  # Early runs have no such file.
            self.pinned_rows.none_left_out = self.args["settings"]["on_bad_row"] == "stop"
        self._written: list[str] | None = None

    def _read_pinned_rows(self) -> dict[str, Any]:
        if self._mirror and self._bucket_is_ahead:
            return self._mirror.read_json(DATA_FILE)
        path = self._folder / DATA_FILE
        return ranks.on_main(lambda: read_versioned(path) if path.is_file() else {})

    def require_same(self, args: Args, source: Source, *, any_base: bool) -> None:
        for place, earlier in self._args.items() if ranks.is_main() else ():
            require_same_run(place, earlier, args, source, any_base=any_base)
        ranks.barrier()

    def download_if_ahead(self) -> None:
        """Its records. The checkpoint follows once the model is there to take it."""
        if self._mirror and self._bucket_is_ahead:
            self._mirror.download_records()

    def write_pinned_rows(self) -> None:
        """The folder's owner alone. After the first time only the failed rows can have changed."""
        if self._written != self.pinned_rows.failed:
            write_text(
                self._folder / DATA_FILE, json_line({"format_version": FORMAT_VERSION, **asdict(self.pinned_rows)})
            )
            if self.pinned_rows.validation_places:
                write_text(
                    self._folder / "validation.txt", "".join(f"{row}\n" for row in self.pinned_rows.validation_places)
                )
            self._written = self.pinned_rows.failed
