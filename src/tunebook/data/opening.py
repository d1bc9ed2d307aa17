"""Opens a job's data: for training with its evaluation rows set apart, for `eval`, and for `predict`."""

from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from tunebook.core.errors import InputError, log
from tunebook.data.earlier_runs import GO_ON, recorded_rows, rows_held_out_before, seen_rows
from tunebook.data.given_splits import find_named_parts, given_evaluation, given_training, rows_of, select
from tunebook.data.overlap import (
    having,
    keys_of,
    mark_familiar,
    require_true_labels,
    require_untrained,
    validation_rows,
    without_evaluated,
    without_related_model_labels,
    without_twins,
)
from tunebook.data.pinned_rows import PinnedRows
from tunebook.data.reader import Reader
from tunebook.data.rows import Rows
from tunebook.data.seen_rows import SeenRows
from tunebook.data.selection import File, Selection, Share
from tunebook.data.survey import MODEL_LABELLED
from tunebook.settings.common import DataSettings

T = TypeVar("T")


def open_training(
    config: DataSettings,
    reader: Reader[T],
    eval_reader: Reader[T] | None = None,
    *,
    ratio_is_fallback: bool = False,
    for_split: bool = False,
    pinned: PinnedRows | None = None,
) -> tuple[Selection[T], Selection[T] | None]:
    """The training records, and the evaluation's: given, split off, or found beside them. Every rank must call this.

    Training has no row that is evaluated on, here or in the run in --load. With `ratio_is_fallback`, --val-ratio counts
    only where there is no other evaluation data. `for_split` finds the classes and groups of the training records in
    any case, for a caller's own `choose_validation`. A trainer passes its `run.pinned_rows`, so that a resumed run has
    the same rows in the same places, and later runs know them.
    """
    config.path("data_path")
    pinned, eval_reader = pinned or PinnedRows(), eval_reader or reader
    options = {"ratio_is_fallback": ratio_is_fallback or config.val_ratio_is_fallback, "for_split": for_split}
    if config.val_ratio and config.eval_data_path and not options["ratio_is_fallback"]:
        raise InputError("give --eval-data-path or --val-ratio, not both")
    training, held_out = given_training(config, reader, eval_reader, pinned, **options)

    is_split = held_out is None and bool(config.val_ratio)
    earlier = (
        recorded_rows(config) if pinned.has_begun else seen_rows(config, eval_reader, training if is_split else None)
    )
    if is_split:
        training, held_out = _split_off(training, eval_reader, earlier, config, is_optional=ratio_is_fallback)
    held_out = held_out and _at_most(held_out, config)
    training = _at_most(without_evaluated(training, held_out, earlier, config, is_split=is_split), config)
    # A split has kept copies of an image together, except for model-labelled ones.
    if held_out and (not is_split or training.numbers(MODEL_LABELLED).any()):
        training, given_away = without_twins(training, held_out, config)
        earlier |= SeenRows(trained=given_away)
    pinned.seen = earlier | SeenRows(keys_of(training), keys_of(held_out))
    if held_out:
        require_true_labels(held_out, config)
        is_trained = mark_familiar(held_out, pinned.seen.trained)
        if config.on_bad_row == "skip" or not training.problems:  # `check` has listed that already.
            require_untrained(held_out, is_trained, config)
    return training, held_out


def open_without_held_out(config: DataSettings, reader: Reader[T]) -> Selection[T]:
    """For making training data: the rows that neither the flags nor the run in --load set apart for evaluation."""
    config.path("data_path")
    records, held_out = given_training(config, reader, reader, PinnedRows())
    earlier = seen_rows(config, reader, records)
    if held_out is None and config.val_ratio:
        chosen = validation_rows(records, config.val_ratio, earlier)
        earlier |= SeenRows(held_out=keys_of(records.only(chosen)))
    return _at_most(without_evaluated(records, held_out, earlier, replace(config, on_bad_row="skip")), config)


def open_evaluation(config: DataSettings, reader: Reader[T], *, pinned: PinnedRows | None = None) -> Selection[T]:
    """--eval-data-path. Of a source that has splits it takes the validation split, or else the test split."""
    config.path("eval_data_path")
    records = _at_most(given_evaluation(config, reader, pinned or PinnedRows()), config)
    require_true_labels(records, config)
    mark_familiar(records, pinned.seen.trained if pinned else recorded_rows(config).trained)
    return records


def open_inputs(config: DataSettings, reader: Reader[T], rows: Rows | None = None) -> Selection[T]:
    """For `predict`: `rows`, or every row of --data-path in its order, whatever its split."""
    if rows is None:
        config.path("data_path")
        parts = find_named_parts(config.data_paths, reader)
        named = [(name, rows_of(part.path, reader, config)) for name, part in parts]
    else:
        named = [(rows.path.stem, rows)]
    files = [File(own, name, reader, config, PinnedRows(), with_keys=False) for name, own in named]
    return _at_most(select([Share(file, np.arange(len(file.rows))) for file in files], config, "input"), config)


def _split_off(
    records: Selection[T], reader: Reader[T], earlier: SeenRows, config: DataSettings, *, is_optional: bool
) -> tuple[Selection[T], Selection[T] | None]:
    pinned, ratio = records.pinned, config.val_ratio
    choose = partial(validation_rows, records, ratio, SeenRows() if config.allow_overlap else earlier)
    if chosen := pinned.validation_rows(records.fingerprint, ratio, choose):
        if len(chosen) == len(records):
            raise InputError(f"every row of {records.path} is evaluation data. --allow-overlap trains on them")
        log.info("--val-ratio %g splits off %d of %d rows", ratio, len(chosen), len(records))
        records, held_out = records.without(chosen), records.only(chosen)
        records, held_out.problems = without_related_model_labels(records, held_out), []
    elif found := len(earlier.held_out) and rows_held_out_before(config, reader, earlier):
        held_out = found
    else:
        cause = "the rows are too few, or all share an image or a passage"
        if having(records, earlier.trained).any():
            cause = f"the run in --load has trained on these rows. {GO_ON}"
        if not (is_optional or pinned.has_begun or records.problems):
            raise InputError(f"--val-ratio splits off nothing: {cause}")
        log.warning("nothing is split off for validation: %s", cause)
        return records, None
    pinned.validation_places = map(held_out.describe, range(len(held_out)))
    return records, held_out


def _at_most(records: Selection[T], config: DataSettings) -> Selection[T]:
    """The same rows under any seed."""
    if not config.max_samples or len(records) <= config.max_samples:
        return records
    log.info("--max-samples takes %d of %d rows", config.max_samples, len(records))
    return records.only(np.random.RandomState(0).permutation(len(records))[: config.max_samples])
