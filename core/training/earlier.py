"""The run that a command would continue: in its folder, at --train-url, or in both."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from tunebook.core.data.memory import DataMemory
from tunebook.core.files import json_line, write_text
from tunebook.core.hardware import ranks
from tunebook.core.sources.models import Source
from tunebook.core.sources.run_files import ARGS_FILE, DATA_FILE, FORMAT_VERSION, Args, list_checkpoints, read_versioned
from tunebook.core.training.args import require_same_run
from tunebook.core.training.mirror import Mirror


class EarlierRun:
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

        remembered = self._read_memory() if self.args else {}
        self.memory = DataMemory(
            **{each.name: remembered[each.name] for each in fields(DataMemory) if each.name in remembered}
        )
        if self.args and not remembered:  # Version 0.1.0 wrote none.
            self.memory.none_left_out = self.args["settings"]["on_bad_row"] == "stop"
        self._written: list[str] | None = None

    def _read_memory(self) -> dict[str, Any]:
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

    def write_memory(self) -> None:
        """The folder's owner alone. After the first time only the failed rows can have changed."""
        if self._written != self.memory.failed:
            write_text(self._folder / DATA_FILE, json_line({"format_version": FORMAT_VERSION, **asdict(self.memory)}))
            if self.memory.validation_places:
                write_text(
                    self._folder / "validation.txt", "".join(f"{row}\n" for row in self.memory.validation_places)
                )
            self._written = self.memory.failed
