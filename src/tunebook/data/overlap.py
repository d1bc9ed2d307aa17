"""Keeps what is evaluated on out of training: in one run, and along a chain of runs that load each other."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tunebook.core.errors import InputError, first_few, log
from tunebook.data.holdout import choose_validation, groups_of
from tunebook.data.samples import NEW, SHARED, TRAINED_ON
from tunebook.data.seen_rows import SeenRows
from tunebook.data.selection import Selection
from tunebook.data.survey import MODEL_LABELLED
from tunebook.data.twins import find_twins
from tunebook.settings.common import DataSettings

T = TypeVar("T")

FEW_ROWS, FEW_SHARE = 5, 0.05  # Real data sets repeat a few rows. More than both is a mix-up of files.


def keys_of(records: Selection[Any] | None) -> np.ndarray:
    if records is None:
        return np.zeros(0, np.int64)
    return np.unique(records.from_survey(lambda survey: survey.inputs + survey.contents)[1])


def having(records: Selection[Any], keys: np.ndarray, *, inputs_only: bool = False) -> np.ndarray:
    """For each record, whether an input, an image or a passage of it is among `keys`."""
    found = np.zeros(len(records), dtype=bool)
    if len(keys):
        indices, own = records.from_survey(lambda each: each.inputs if inputs_only else each.inputs + each.contents)
        found[indices[np.isin(own, keys)]] = True
    return found


def evaluated_inputs(records: Selection[Any]) -> np.ndarray:
    """For each record, the key of its last input."""
    indices, keys = records.from_survey(lambda survey: survey.inputs)
    found = np.zeros(len(records), np.int64)
    found[indices] = keys
    return found


def validation_rows(records: Selection[Any], ratio: float, earlier: SeenRows) -> list[int]:
    """Those that earlier runs have held out, and a share of those that they have never seen."""
    if (by_model := records.numbers(MODEL_LABELLED)).any():
        others = np.flatnonzero(by_model == 0)
        return others[validation_rows(records.only(others), ratio, earlier)].tolist() if len(others) else []
    is_trained, is_reserved = having(records, earlier.trained), having(records, earlier.held_out)
    if not (is_trained | is_reserved).any():
        # A run that began without a record of its rows chose them before near-duplicates were looked for.
        return choose_validation(records, ratio, near_duplicates=not records.pinned.has_begun)
    # A new row follows the known ones of its group, as a copy does its image.
    groups, is_new = groups_of(records), ~is_trained & ~is_reserved
    is_reserved |= is_new & np.isin(groups, groups[is_reserved])
    new = np.flatnonzero(~np.isin(groups, groups[~is_new]))
    kept = np.flatnonzero(is_reserved & ~np.isin(evaluated_inputs(records), earlier.trained))
    log.info("the run in --load has trained on %d of these rows, and held out %d", is_trained.sum(), len(kept))
    if (lacking := ratio * len(records) - len(kept)) < 1 or not len(new):
        return [*map(int, kept)]
    chosen = choose_validation(records.only(new), max(ratio, min(0.5, lacking / len(new))))
    return sorted(map(int, [*kept, *new[chosen]]))


def without_related_model_labels(training: Selection[T], validation: Selection[T]) -> Selection[T]:
    """Such a row cannot follow its document into the validation data, so it goes to neither side."""
    if not len(related := np.flatnonzero(training.numbers(MODEL_LABELLED) * having(training, keys_of(validation)))):
        return training
    log.info("%d model-labelled row(s) are left out, since they share a document with a validation row", len(related))
    return training.without(related)


def without_evaluated(
    training: Selection[T],
    held_out: Selection[T] | None,
    earlier: SeenRows,
    config: DataSettings,
    *,
    is_split: bool = False,
) -> Selection[T]:
    """A run leaves out the same rows to its end, whatever becomes of its evaluation data."""
    pinned = training.pinned
    if training.fingerprint not in pinned.evaluated:
        is_kept_whole = config.allow_overlap or (pinned.has_begun and not pinned.evaluated)
        pinned.evaluated[training.fingerprint] = (
            [] if is_kept_whole else _evaluated(training, held_out, earlier, config, is_split)
        )
    if not (left_out := pinned.evaluated[training.fingerprint]) or len(left_out) == len(training):
        return training
    log.warning(
        "%d training row(s) are left out, since this run or the one in --load evaluates on them: %s",
        len(left_out),
        _places(training, np.array(left_out)),
    )
    return training.without(left_out)


def without_twins(
    training: Selection[T], held_out: Selection[T], config: DataSettings
) -> tuple[Selection[T], np.ndarray]:
    """Likewise for copies of images. Also gives the keys that the rest gives away. Every rank must call this."""
    twins, pinned = find_twins(training, held_out), training.pinned
    is_kept_whole = config.allow_overlap or pinned.has_begun
    if not is_kept_whole and len(twins.repeats) == len(training):
        is_kept_whole = True  # for `check`, which goes on
        if len(training) and not training.problems:
            _stop(
                training,
                config,
                f"every row of {training.path} is a copy of an evaluation row. --allow-overlap trains on them",
            )
    left_out = pinned.evaluated.setdefault(f"{training.fingerprint} copies", [] if is_kept_whole else twins.repeats)
    given_away = [key for row in twins.given_away.keys() - {*left_out} for key in twins.given_away[row]]
    if left_out:
        places = _places(training, np.array(left_out))
        log.warning("%d training row(s) are left out, as near-duplicates of evaluation rows: %s", len(left_out), places)
        training = training.without(left_out)
    return training, np.array(given_away, dtype=np.int64)


def _evaluated(
    training: Selection[Any], held_out: Selection[Any] | None, earlier: SeenRows, config: DataSettings, is_split: bool
) -> list[int]:
    is_evaluated = having(training, earlier.held_out)
    if held_out is not None:
        asked = evaluated_inputs(held_out)
        is_repeat = having(training, asked, inputs_only=True)
        is_repeated = np.isin(asked, keys_of(training)) if is_repeat.any() else is_repeat
        # In a split, these are long conversations that begin as a short one does.
        if config.on_bad_row != "skip" and not is_split and (_are_many(is_repeat) or _are_many(is_repeated)):
            _stop(
                training,
                config,
                f"{is_repeat.sum()} of {len(training)} training rows have the same input as an evaluation row: "
                f"{_places(training, np.flatnonzero(is_repeat))}. Evaluate on other rows, as --val-ratio does. "
                "--on-bad-row skip leaves these out of training, and --allow-overlap keeps them",
            )
            return []
        is_evaluated |= is_repeat
    if len(training) and is_evaluated.all():
        _stop(training, config, f"every row of {training.path} is evaluation data. --allow-overlap trains on them")
    return np.flatnonzero(is_evaluated).tolist()


def mark_familiar(held_out: Selection[Any], trained: np.ndarray) -> np.ndarray:
    """So that the rest gets scores of its own. Returns which records were trained on."""
    is_trained, is_shared = np.isin(evaluated_inputs(held_out), trained), having(held_out, trained)
    familiar = np.select([is_trained, is_shared], [TRAINED_ON, SHARED], NEW)
    held_out.sources = replace(held_out.sources, familiar=familiar)
    for kind, what in ((TRAINED_ON, "are trained on"), (SHARED, "share an image or a passage with the training data")):
        if len(indices := np.flatnonzero(familiar == kind)):
            rest = ". The scores of the rest are named unseen/" * bool((familiar == NEW).any())
            places = _places(held_out, indices)
            log.warning("%d of %d evaluation row(s) %s: %s%s", len(indices), len(held_out), what, places, rest)
    return is_trained


def require_untrained(held_out: Selection[Any], is_trained: np.ndarray, config: DataSettings) -> None:
    """What an earlier run, or an earlier part of this one, has learned cannot be left out any more."""
    if not config.allow_overlap and (_are_many(is_trained) or (len(held_out) and is_trained.all())):
        _stop(
            held_out,
            config,
            f"{is_trained.sum()} of {len(held_out)} evaluation rows have been trained on already, so their scores "
            "would be too high. Evaluate on other rows, as --val-ratio does, or accept that with --allow-overlap",
        )


def require_true_labels(held_out: Selection[Any], config: DataSettings) -> None:
    if len(indices := np.flatnonzero(held_out.numbers(MODEL_LABELLED))):
        cause = "A score on them would show only how alike two models are. Evaluate on rows that a person has checked"
        _stop(
            held_out,
            config,
            f"{len(indices)} evaluation row(s) are model-labelled: {_places(held_out, indices)}. {cause}",
        )


def _are_many(flags: np.ndarray) -> bool:
    return bool(flags.sum() > max(FEW_ROWS, FEW_SHARE * len(flags)))


def _stop(records: Selection[Any], config: DataSettings, message: str) -> None:
    """`check` lists it with the bad rows."""
    if config.on_bad_row in ("stop", "skip"):
        raise InputError(message)
    records.problems.append(message)


def _places(records: Selection[Any], indices: np.ndarray) -> str:
    return first_few([*map(records.where, indices[:3].tolist())]) + " and others" * (len(indices) > 3)
