"""The run that a command would continue: in its folder, at --train-url, or in both."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from tunebook.core.files import FORMAT_VERSION, json_line, read_versioned, write_text
from tunebook.core.model_files import ARGS_FILE
from tunebook.data.pinned_rows import PinnedRows
from tunebook.data.seen_rows import SeenRows
from tunebook.hardware import ranks
from tunebook.sources.models import Source
from tunebook.sources.run_files import DATA_FILE, SEEN_FILE, Args, list_checkpoints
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

        self.pinned_rows = PinnedRows.of_run(self.args, self._read_pinned_rows()) if self.args else PinnedRows()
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

    def write_rows_at_start(self) -> None:
        """The folder's owner alone."""
        pinned, path = self.pinned_rows, self._folder / SEEN_FILE
        if pinned.opened:  # A recipe may open its data without them.
            (pinned.seen | SeenRows.read(path) if self.args and path.is_file() else pinned.seen).write(path)
        if places := "".join(f"{place}\n" for place in pinned.validation_places):
            write_text(self._folder / "validation.txt", places)
        self.write_pinned_rows()

    def write_pinned_rows(self) -> None:
        """The folder's owner alone. After the first time only the failed rows can have changed."""
        if self._written != self.pinned_rows.failed:
            write_text(
                self._folder / DATA_FILE, json_line({"format_version": FORMAT_VERSION, **asdict(self.pinned_rows)})
            )
            self._written = self.pinned_rows.failed
