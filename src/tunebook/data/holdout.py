"""--val-ratio: splits off validation data, keeping together the rows that share something."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch

from tunebook.core.errors import log
from tunebook.core.seeds import seeded
from tunebook.data.near_duplicates import group_images
from tunebook.data.selection import Selection

SEED = 42  # not --seed, so that runs with different seeds are scored on the same rows
MOST_DOCUMENTS = 3  # A page that is in more is a cover or a standard text, and does not make them one document.


def choose_validation(
    records: Selection[Any], ratio: float, seed: int = SEED, *, near_duplicates: bool = True
) -> list[int]:
    """Indices of about `ratio` of each class, or without classes of each source. Each keeps something to train on.

    Rows stay together if they share an image, a passage or their `group`, or have copies of one image. Every rank must
    call this.
    """
    strata, leaders = _strata_and_leaders(records, near_duplicates)
    groups: dict[int, list[int]] = defaultdict(list)
    for index, leader in enumerate(leaders):
        groups[leader].append(index)
    by_stratum: dict[str, list[list[int]]] = defaultdict(list)
    for leader, members in groups.items():
        by_stratum[strata[leader]].append(members)

    left = Counter(strata)

    def take(members: list[int]) -> bool:
        """Unless that would leave a class without training rows. A group may hold several classes."""
        own = Counter(strata[index] for index in members)
        if is_spare := all(count < left[name] for name, count in own.items()):
            left.subtract(own)
        return is_spare

    chosen: list[int] = []
    for name, candidates in by_stratum.items():
        wanted, taken = max(1, round(ratio * sum(map(len, candidates)))), list[list[int]]()
        with seeded(seed, "split", name):
            order = torch.randperm(len(candidates)).tolist()
        for position in order:
            # A group that would overshoot by more than is lacking waits for a smaller one.
            members = candidates[position]
            if len(taken) < len(candidates) - 1 and len(members) < 2 * wanted and take(members):
                taken.append(members)
                wanted -= len(members)
        if not taken and len(candidates) > 1:
            taken = [next(filter(take, sorted(candidates, key=len)), [])]
        chosen += [index for members in taken for index in members]
    if len(groups) < len(records):
        log.info(
            "the %d rows form %d groups that share no image, document, passage or `group`", len(records), len(groups)
        )
    return sorted(chosen)


def groups_of(records: Selection[Any]) -> np.ndarray:
    """For each record, a number that those have in common which stay together. Every rank must call this."""
    return np.array(_strata_and_leaders(records, near_duplicates=True)[1])


def _strata_and_leaders(records: Selection[Any], near_duplicates: bool) -> tuple[list[str], list[int]]:
    """For each record: its stratum, and the first record of its group."""
    strata, start = [""] * len(records), 0
    for share in records.shares:
        file, indices = share.file, np.full(len(share.file.rows), -1)
        indices[share.rows] = start + np.arange(len(share.rows))
        start += len(share.rows)
        for name, rows in file.survey.strata.items():
            for index in (found := indices[rows])[found >= 0].tolist():
                strata[index] = name if file.reader.stratum or len(records.sources.names) == 1 else file.source
    pairs = np.stack(records.from_survey(lambda survey: survey.shares), axis=1)
    leaders = _leaders(pairs, len(records))
    if near_duplicates:
        leaders = _leaders(np.concatenate([pairs, _copies(records, leaders)]), len(records))
    return strata, leaders.tolist()


def _copies(records: Selection[Any], leaders: np.ndarray) -> np.ndarray:
    """Pairs of a record and its image's group. Those are negative, and so differ from the survey's keys."""
    images = group_images(records)
    pages = np.unique(np.stack([images.groups, leaders[images.rows]])[:, images.is_page], axis=1)[0]
    is_standard = np.isin(images.groups, np.flatnonzero(np.bincount(pages) > MOST_DOCUMENTS))
    return np.stack([images.rows, -1 - images.groups], axis=1)[~is_standard]


def _leaders(pairs: np.ndarray, count: int) -> np.ndarray:
    """From pairs of a record and something that it holds, to the first record that each is connected with."""
    from scipy.sparse import coo_array, csgraph

    holders, keys = pairs.T
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    holders = holders.astype(np.int32)  # csgraph takes no wider indices.
    links = coo_array((np.ones(len(keys)), (holders, holders[firsts][numbers])), shape=(count, count))
    groups = csgraph.connected_components(links, directed=False)[1]
    return np.unique(groups, return_index=True)[1][groups]
