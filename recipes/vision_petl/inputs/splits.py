"""From the flags to the images to train on and to score, and their classes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from tunebook import InputError, first_few, log, seeded
from tunebook.data import (
    PinnedRows,
    Selection,
    choose_validation,
    image_rows,
    media_digest,
    open_evaluation,
    open_inputs,
    open_training,
)

from ..config import Config
from .labels import (
    ONE_LABEL,
    in_order,
    joined_labels,
    merge_spellings,
    normalised,
    similar_labels,
    spaced_labels,
    spelling_of,
    warn_of_doubtful,
)
from .reader import LabelledImage, image_reader

CLASSES_NAMED = 100
VALIDATION_RATIO = 0.2


@dataclass(frozen=True)
class Labelled:
    records: Selection[LabelledImage]
    labels: list[tuple[str, ...]]  # of each record: one, unless --multi-label

    def only(self, indices: list[int]) -> "Labelled":
        return Labelled(self.records.only(indices), [self.labels[index] for index in sorted(indices)])

    def counts(self) -> Counter[str]:
        return Counter(chain.from_iterable(self.labels))


def choose_images(
    config: Config, pinned: PinnedRows | None = None, known: Sequence[str] = ()
) -> tuple[Labelled, Labelled | None, list[str]]:
    """The training images; the held-out ones: given, found beside them, or split off; and the classes.

    Those that a loaded run has `known` come first, in its spelling.
    """
    spelling = spelling_of(config)
    records, other = open_training(
        config, image_reader(config), ratio_is_fallback=True, for_split=config.validate, pinned=pinned
    )
    training, held_out = _labelled(records, config), _labelled(other, config) if other else None
    counts = training.counts()
    if config.max_samples and held_out:  # A few rows may miss some classes.
        counts.update(dict.fromkeys(held_out.counts(), 0))
    _refuse_similar(records, [*counts, *(held_out.counts() if held_out else ())], known, config)
    class_of = merge_spellings(counts, spelling)
    found, earlier = {spelling(name): name for name in class_of.values()}, {*map(spelling, known)}
    classes = [name for name in known if spelling(name) in found]
    classes += in_order(name for key, name in found.items() if key not in earlier)
    if len(classes) == 1 and not (config.multi_label or known):
        problem = f"{records.path} has only the class {classes[0]}; a classifier needs two or more"
        _refuse(records, [f"{problem}. Give the folder that holds the class folders, or a table of labels"], config)
    if training.labels and not classes:
        raise InputError(f"no image of {records.path} has a label")
    warn_of_doubtful(classes)

    if config.samples_per_class:
        training = training.only(_few_of_each_class(training, held_out, class_of, config))
    if config.validate:
        training, held_out = _split_for_validation(training)
    _log_classes("training on", training.records, map(class_of.__getitem__, training.counts().elements()))
    if held_out:
        _require_known(held_out, classes, config)
    return training, held_out, classes


def _refuse_similar(records: Selection[LabelledImage], labels: list[str], known: Sequence[str], config: Config) -> None:
    """What the loaded model tells apart is settled."""
    pairs = sorted({*similar_labels([*labels, *known])} - {*similar_labels(known)})
    if pairs and config.similar_labels == "stop":
        problem = (
            f"{records.path} has labels that differ only in case or in how words are joined: {first_few(pairs)}. "
            "Add --similar-labels merge if they mean the same, or --similar-labels keep if they are different classes"
        )
        _refuse(records, [problem], config)
    spaced = [label for label in spaced_labels({*labels}) if label not in known]
    if spaced and config.similar_labels != "keep":
        problem = (
            f"{records.path} has labels that are made of other labels: {first_few(spaced)}. {ONE_LABEL}, and separate "
            "words with `;`. If each is one class, add --similar-labels keep"
        )
        _refuse(records, [problem], config)


def _split_for_validation(training: Labelled) -> tuple[Labelled, Labelled]:
    records = training.records
    # A resumed run without a record of these rows chose them before near-duplicates were looked for.
    choose = partial(choose_validation, records, VALIDATION_RATIO, near_duplicates=not records.pinned.has_begun)
    if not (chosen := records.pinned.validation_rows(records.fingerprint, VALIDATION_RATIO, choose)):
        raise InputError("no class has two training images that may be parted, so none can be held out for validation")
    return training.only(sorted({*range(len(training.labels))} - {*chosen})), training.only(chosen)


def choose_held_out(config: Config, classes: list[str] | None = None) -> tuple[Labelled, list[str]]:
    """--eval-data-path alone, and `classes` or else its own."""
    held_out = _labelled(open_evaluation(config, image_reader(config)), config)
    _refuse_similar(held_out.records, [*held_out.counts()], classes or (), config)
    classes = classes or in_order(merge_spellings(held_out.counts(), spelling_of(config)).values())
    _require_known(held_out, classes, config)
    return held_out, classes


def choose_inputs(config: Config) -> Selection[LabelledImage]:
    """The input of `predict`."""
    if bool(config.images) == bool(config.data_path):
        raise InputError("predict takes either --images or --data-path")
    rows = image_rows(config.images) if config.images else None
    return open_inputs(config, image_reader(config, labelled=False), rows)


def _labelled(records: Selection[LabelledImage], config: Config) -> Labelled:
    if len(records) and all(records[index].group_is_mark for index in range(len(records))):
        advice = "If it is a class, rename it, as in --columns group=groups. Otherwise give the groups other names"
        _refuse(
            records, [f"{records.path}: its column group, of 0 and 1, may be a class or the groups. {advice}"], config
        )
    return _with_all_labels(records) if config.multi_label else _with_one_label(records, config)


def _with_all_labels(records: Selection[LabelledImage]) -> Labelled:
    """An image in several rows, or copied into several class folders, is one sample with the labels of all."""
    first_rows: dict[str, int] = {}
    labels: dict[int, dict[str, None]] = defaultdict(dict)
    for index in range(len(records)):
        image = records[index]
        is_listed = image.name and image.label not in Path(image.name).parts
        key = str(image.media) if is_listed else media_digest(image.media)
        labels[first_rows.setdefault(key, index)] |= dict.fromkeys(image.labels or ())
    if len(labels) < len(records):
        log.info(
            "%s: its %d rows are %d images, each with the labels of all its rows",
            records.path,
            len(records),
            len(labels),
        )
    return Labelled(records.only([*labels]), [(*own,) for own in labels.values()])


def _with_one_label(records: Selection[LabelledImage], config: Config) -> Labelled:
    """Finds the images with several labels that a row alone does not show. They are bad rows like any other."""
    labels, rows_of = [], defaultdict(list)
    for index in range(len(records)):
        image = records[index]
        labels.append(image.label or "")
        if image.name:
            rows_of[str(image.media)].append(index)
    joined = joined_labels({*map(normalised, set(labels))})
    faults = {
        index: f"its label {label} joins several (to make them one class, join them with +)"
        for index, label in enumerate(labels)
        if normalised(label) in joined
    }
    for path, rows in rows_of.items():
        if len(rows) > 1 and len(own := {spelling_of(config)(labels[index]) for index in rows}) > 1:
            faults |= dict.fromkeys(rows, f"{path} is listed with the labels {first_few(sorted(own))}")
    labelled = Labelled(records, [(label,) for label in labels])
    if not faults:
        return labelled

    problems = [f"{records.where(index)}: {faults[index]}. {ONE_LABEL}" for index in sorted(faults)]
    if config.on_bad_row == "skip" and len(faults) < len(records):
        for problem in problems:
            log.warning("skipped %s", problem)
    else:
        _refuse(records, problems, config)
    return labelled.only([index for index in range(len(records)) if index not in faults])


def _refuse(records: Selection[LabelledImage], problems: list[str], config: Config) -> None:
    """`check` goes on, and lists them with the bad rows."""
    if config.on_bad_row in ("stop", "skip"):
        raise InputError(problems[0] + f"\n`check` lists {len(problems) - 1} more" * (len(problems) > 1))
    records.problems += problems


def _require_known(held_out: Labelled, classes: list[str], config: Config) -> None:
    """Under --reject, the right answer for another class is "none of these"."""
    records, spelling = held_out.records, spelling_of(config)
    class_of = {spelling(name): name for name in classes}
    known, labels = {*classes}, [class_of.get(spelling(label), label) for label in held_out.counts().elements()]
    _log_classes("evaluating on", records, labels)
    if absent := in_order(known - {*labels}):
        log.warning(
            "%d class(es) have no image to evaluate on, so no score covers them: %s",
            len(absent),
            first_few(absent, CLASSES_NAMED),
        )
    if classes and not config.reject and (unknown := in_order({*labels} - known)):
        _refuse(records, [f"{records.path} has classes that training does not have: {first_few(unknown)}"], config)


def _log_classes(purpose: str, records: Selection[LabelledImage], labels: Iterable[str]) -> None:
    counts = Counter(labels)
    named = first_few([f"{name} ({counts[name]})" for name in in_order(counts)], CLASSES_NAMED)
    log.info("%s %d images of %d classes: %s", purpose, len(records), len(counts), named)


def _few_of_each_class(
    training: Labelled, held_out: Labelled | None, class_of: dict[str, str], config: Config
) -> list[int]:
    """Each class is shuffled whole, with what was split off from it: stored runs depend on that order."""
    index_at = {position: index for index, position in enumerate(training.records.positions.tolist())}
    label_at = dict(zip(index_at, training.labels, strict=True))
    if held_out and held_out.records.whole_fingerprint == training.records.whole_fingerprint:
        label_at = dict(zip(held_out.records.positions.tolist(), held_out.labels, strict=True)) | label_at
    members = defaultdict(list)
    for position in sorted(label_at):
        for label in label_at[position] or [""]:
            members[class_of.get(label)].append(position)

    chosen, seed = [], config.seed if config.subset_seed is None else config.subset_seed
    for name, positions in members.items():
        with seeded(seed, "split", name):
            shuffled = [positions[place] for place in torch.randperm(len(positions))]
        chosen += [index_at[position] for position in shuffled if position in index_at][: config.samples_per_class]
    return sorted({*chosen})
