"""The `check` verb: reads all the data as training would, and loads no weights."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from tunebook.console import USERS_TEXT, track
from tunebook.core.errors import BadRow, InputError, first_few, log
from tunebook.data.dataset import Dataset
from tunebook.data.images import load_image
from tunebook.data.media import Media, media_digest
from tunebook.data.samples import S, log_shrinking
from tunebook.data.selection import Selection
from tunebook.settings.common import DataSettings

C = TypeVar("C", bound=DataSettings)

SAMPLES_SHOWN = 3
NEARLY_BLACK, BLANK_RANGE = 24, 4  # of 255
SUPERVISED_MARKS = "⟦⟧"


class Inspectable(Dataset[S], Protocol[S]):
    # The rows that were refused when the file was opened.
    problems: list[str]

    def show(self, sample: S) -> str:
        """The sample as text, with what is supervised between `SUPERVISED_MARKS`."""

    def identify(self, index: int) -> tuple[str, str]:
        """The sample's id, and a digest of what the model is asked."""


def collecting(config: C) -> C:
    """For `check`: the data neither stops at its bad rows nor skips them, and keeps them in `problems`."""
    return dataclasses.replace(config, on_bad_row="collect")  # type: ignore[arg-type]


def check_records(datasets: Sequence[Any], warnings_of: Callable[[Any, Any], Iterable[str]] = lambda *_: ()) -> None:
    """`check` for `Inspectable` datasets whose `records` come from a `Reader`: for training, then for evaluation.

    Open them with `collecting(config)`. `warnings_of` a dataset and a sample gives words to follow "a sample".
    """
    problems: list[str] = []
    for dataset in datasets:
        problems += dataset.problems
        names = dataset.records.sources.names
        title = dataset.records.path if len(dataset.records.shares) == 1 else Path(" + ".join(names))
        _inspect(dataset, title, problems, partial(warnings_of, dataset))
        _warn_of_dull_images(dataset.records, getattr(dataset, "white_level", None))
    _conclude(problems)


def _warn_of_dull_images(records: Selection[Any], white_level: int | None) -> None:
    seen, dull = set[str](), dict[str, list[str]]()
    for index in track(range(len(records)), "looking at images", len(records)):
        for shared in records.images(index):
            if (key := media_digest(shared) if isinstance(shared, bytes) else str(shared)) not in seen:
                seen.add(key)
                if fault := _dullness(shared, white_level):
                    dull.setdefault(fault, []).append(
                        records.where(index) if isinstance(shared, bytes) else str(shared)
                    )
    for fault, names in dull.items():
        log.warning("%d image(s) are %s: %s", len(names), fault, first_few(names))


def _dullness(media: Media, white_level: int | None) -> str | None:
    with suppress(BadRow):  # It is a video, or is listed as a bad row.
        darkest, brightest = np.array(load_image(media, white_level=white_level).getextrema()).T
        if brightest.max() <= NEARLY_BLACK:
            return "nearly black"
        if (brightest - darkest).max() <= BLANK_RANGE:
            return "blank"
    return None


def _conclude(problems: list[str]) -> None:
    if problems := list(dict.fromkeys(problems)):
        raise InputError("\n".join([f"{len(problems)} bad row(s)", *problems]))
    log.info("no bad rows")


def _inspect(
    dataset: Inspectable[Any], path: Path, problems: list[str], warnings_of: Callable[[Any], Iterable[str]]
) -> None:
    """Logs a summary, and adds to `problems`."""
    lengths, shown, notes, scales = [], list[str](), Counter[str](), Counter[int]()
    for index in track(range(len(dataset)), f"reading {path.name}", len(dataset)):
        try:
            sample = dataset.load(index, 0)
        except BadRow as error:
            problems.append(str(error))
            continue
        lengths.append(sample.tokens + sample.cut_tokens)
        notes.update([*sample.notes, *warnings_of(sample)])
        scales[round(100 * sample.image_scale)] += 1
        if len(shown) < SAMPLES_SHOWN:
            shown.append(f"--- {dataset.identify(index)[0]}\n{dataset.show(sample)}")

    log.info("%s: %d usable sample(s)", path, len(lengths))
    if any(lengths):
        figures = np.percentile(lengths, [0, 50, 90, 99, 100], method="higher")
        log.info("tokens per sample: least %d, median %d, 90%% %d, 99%% %d, most %d", *figures)
    log_shrinking(scales)
    for note, count in notes.items():
        log.warning("%d time(s), a sample %s", count, note)
    if shown:
        text = "\n".join(shown)
        log.info("the first samples, with what is supervised in %s:\n%s", SUPERVISED_MARKS, text, extra=USERS_TEXT)
