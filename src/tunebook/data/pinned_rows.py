"""What a run records of its data, so that its samples keep their places when a broken image is deleted or mended."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from tunebook.core.errors import first_few, log
from tunebook.core.files import digest
from tunebook.data.rows import Row, Rows
from tunebook.data.seen_rows import SeenRows

LONGEST_KEPT_TEXT = 255  # enough for a label, which is a folder's name
MOST_FAILED = 1000


@dataclass
class PinnedRows:
    """A run has it as `pinned_rows`. Its fields are the content of data-rows.json."""

    # By the rows' fingerprint: the rows that were bad from the start.
    left_out: dict[str, list[int]] = field(default_factory=dict)
    # By the same: a folder's name, and its images, each with its size, its row's digest and the start of its row.
    folders: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    # The messages of rows that failed to load.
    failed: list[str] = field(default_factory=list)
    # By the records' fingerprint and the ratio: those that were split off.
    validation: dict[str, list[int]] = field(default_factory=dict)

    # By the training records' fingerprint: those that were left out, since they are evaluated on.
    evaluated: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def of_run(cls, args: Mapping[str, Any], stored: Mapping[str, Any]) -> "PinnedRows":
        """From the contents of a run's args.json and data-rows.json. Early runs have no such file."""
        pinned = cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})
        pinned.none_left_out = not stored and args["settings"].get("on_bad_row") == "stop"
        pinned.has_begun = True
        return pinned

    def __post_init__(self) -> None:
        self.has_begun = False  # whether the run has saved a step
        self.seen = SeenRows()  # by this run and those before it, once its data is open
        self.opened: set[str] = set()  # the fingerprints that this job has met
        self._opened_before = set(self.left_out)
        self.validation_places: Iterable[str] = ()
        self.none_left_out = False  # for a run that has no record, but could not have begun with a bad row

    @property
    def has_new_data(self) -> bool:
        return bool(self._opened_before and self.opened - self._opened_before)

    def note_failed(self, problems: Iterable[str]) -> None:
        self.failed = [*dict.fromkeys([*self.failed, *problems])][-MOST_FAILED:]

    def validation_rows(self, fingerprint: str, ratio: float, choose: Callable[[], list[int]]) -> list[int]:
        """Chosen once for a run, since the groups depend on images that may go."""
        if (key := f"{fingerprint} {ratio}") not in self.validation:
            self.validation[key] = choose()
        return self.validation[key]

    def rows_to_leave_out(self, fingerprint: str, bad: Iterable[int], only_missing: Iterable[int]) -> list[int]:
        """A row whose image has gone since the run began stays, and is skipped when its turn comes."""
        self.opened.add(fingerprint)
        earlier = self.left_out.get(fingerprint, [] if self.none_left_out else None)
        self.left_out[fingerprint] = sorted(bad if earlier is None else {*earlier, *set(bad) - set(only_missing)})
        if mended := set(earlier or ()) - set(bad):
            log.warning("%d row(s) that were bad when this run began are still left out", len(mended))
        return self.left_out[fingerprint]

    def as_first_listed(self, rows: Rows) -> Rows:
        """For a folder of images: the rows that the run began with, if some of them have only gone."""
        listing, rows.listing = rows.listing, None
        if not listing or rows.fingerprint in self.folders:
            return rows
        root, images = listing.root, [Path(row["image"]) for row in listing.images]
        if not all(image.is_relative_to(root) for image in images):
            return rows
        names = [image.relative_to(root).as_posix() for image in images]
        entries = zip(names, listing.content, strict=True)
        now = {name: (size, digest(row), _shortened(row)) for name, (_, size, row) in entries}
        for fingerprint, (folder_name, first) in self.folders.items():
            if folder_name != root.name or not all(first.get(name, [0, 0])[1] == now[name][1] for name in now):
                continue
            resized = [name for name in now if now[name][0] != first[name][0]]
            if all(any(f"{name} " in problem for problem in self.failed) for name in resized):
                if resized:
                    log.info("these broken images have been replaced: %s", first_few(resized))
                present = dict(zip(names, listing.images, strict=True))
                whole = [present.get(name, first[name][2] | {"image": str(root / name)}) for name in first]
                pinned = Rows.from_values(root, listing.expand(whole), fingerprint, "image")
                pinned.form, pinned.folder, pinned.encoding = rows.form, rows.folder, rows.encoding
                return pinned
        self.folders[rows.fingerprint] = root.name, now
        return rows


def _shortened(row: Row) -> Row:
    return {key: value[:LONGEST_KEPT_TEXT] if isinstance(value, str) else value for key, value in row.items()}
