"""The `check` verb: reads all the data as training would, and loads no weights."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from tunebook.core.console import log, track
from tunebook.core.data.samples import Dataset, S
from tunebook.core.errors import BadRow, InputError, first_few
from tunebook.core.settings import DataSettings

C = TypeVar("C", bound=DataSettings)

SAMPLES_SHOWN = 3
SUPERVISED_MARKS = "⟦⟧"


class Inspectable(Dataset[S], Protocol[S]):
    # The rows that were refused when the file was opened.
    problems: list[str]

    def show(self, sample: S) -> str:
        """The sample as text, with what is supervised between `SUPERVISED_MARKS`."""

    def identify(self, index: int) -> tuple[str, str]:
        """The sample's id, and a digest of what the model is asked."""


def check_data(config: C, open_dataset: Callable[[C, Path, bool], Inspectable[Any]]) -> None:
    """`open_dataset` takes the config, a path, and whether that is training data."""
    if not (config.data_path or config.eval_data_path):
        raise InputError("check needs --data-path or --eval-data-path")
    # Neither stopping nor skipping: the datasets only collect their bad rows.
    config = dataclasses.replace(config, on_bad_row="collect")  # type: ignore[arg-type]
    problems: list[str] = []
    contents = []
    for path, training in ((config.data_path, True), (config.eval_data_path, False)):
        if path:
            dataset = open_dataset(config, path, training)
            problems += dataset.problems
            contents.append(_inspect(dataset, path, problems))

    if len(contents) == 2 and (shared := [name for key, name in contents[1].items() if key in contents[0]]):
        log.warning("%d evaluation sample(s) are in the training data too: %s", len(shared), first_few(shared))
    if problems := list(dict.fromkeys(problems)):
        raise InputError("\n".join([f"{len(problems)} bad row(s)", *problems]))
    log.info("no bad rows")


def _inspect(dataset: Inspectable[Any], path: Path, problems: list[str]) -> dict[str, str]:
    """Logs a summary, adds to `problems`, and returns the samples' ids by digest."""
    lengths, shown, notes, ids = [], list[str](), Counter[str](), {}
    for index in track(range(len(dataset)), f"reading {path.name}", len(dataset)):
        try:
            sample = dataset.load(index, 0)
        except BadRow as error:
            problems.append(str(error))
            continue
        lengths.append(sample.tokens + sample.cut_tokens)
        notes.update(sample.notes)
        name, key = dataset.identify(index)
        ids[key] = name
        if len(shown) < SAMPLES_SHOWN:
            shown.append(f"--- {name}\n{dataset.show(sample)}")

    log.info("%s: %d usable sample(s)", path, len(lengths))
    if any(lengths):
        figures = np.percentile(lengths, [0, 50, 90, 99, 100], method="higher")
        log.info("tokens per sample: least %d, median %d, 90%% %d, 99%% %d, most %d", *figures)
    for note, count in notes.items():
        log.warning("%d time(s), a sample %s", count, note)
    if shown:
        log.info("the first samples, with what is supervised in %s:\n%s", SUPERVISED_MARKS, "\n".join(shown))
    return ids
