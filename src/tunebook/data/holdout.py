"""--val-ratio: splits off validation data, keeping together the rows that share something."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from tunebook.core.errors import log
from tunebook.core.seeds import seeded
from tunebook.data.selection import Selection

SEED = 42  # not --seed, so that runs with different seeds are scored on the same rows


def choose_validation(records: Selection[Any], ratio: float, seed: int = SEED) -> list[int]:
    """Indices of about `ratio` of each class, or without classes of each source. Each keeps something to train on."""
    strata, leaders = _strata_and_leaders(records)
    groups: dict[int, list[int]] = defaultdict(list)
    for index, leader in enumerate(leaders):
        groups[leader].append(index)
    by_stratum: dict[str, list[list[int]]] = defaultdict(list)
    for leader, members in groups.items():
        by_stratum[strata[leader]].append(members)

    chosen: list[int] = []
    for name, candidates in by_stratum.items():
        wanted, taken = max(1, round(ratio * sum(map(len, candidates)))), list[list[int]]()
        with seeded(seed, "split", name):
            order = torch.randperm(len(candidates)).tolist()
        for position in order:
            # A group that would overshoot by more than is lacking waits for a smaller one.
            if len(taken) < len(candidates) - 1 and len(candidates[position]) < 2 * wanted:
                taken.append(candidates[position])
                wanted -= len(taken[-1])
        taken = taken or sorted(candidates, key=len)[: len(candidates) > 1]
        chosen += [index for members in taken for index in members]
    if len(groups) < len(records):
        log.info("the %d rows form %d groups that share no image, document or passage", len(records), len(groups))
    return sorted(chosen)


def _strata_and_leaders(records: Selection[Any]) -> tuple[list[str], list[int]]:
    """For each record: its stratum, and the first record of its group."""
    from scipy.sparse import coo_array, csgraph

    strata, holdings = [""] * len(records), []
    start = 0
    for share in records.shares:
        file, indices = share.file, np.full(len(share.file.rows), -1)
        indices[share.rows] = start + np.arange(len(share.rows))
        start += len(share.rows)
        for name, rows in file.survey.strata.items():
            for index in (found := indices[rows])[found >= 0].tolist():
                strata[index] = name if file.reader.stratum or len(records.sources.names) == 1 else file.source
        pairs = np.array(file.survey.shares, dtype=np.int64).reshape(-1, 2)
        pairs[:, 0] = indices[pairs[:, 0]]
        holdings.append(pairs[pairs[:, 0] >= 0])
    holders, keys = np.concatenate(holdings).T
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    holders = holders.astype(np.int32)  # csgraph takes no wider indices.
    links = coo_array((np.ones(len(keys)), (holders, holders[firsts][numbers])), shape=(len(records),) * 2)
    groups = csgraph.connected_components(links, directed=False)[1]
    return strata, np.unique(groups, return_index=True)[1][groups].tolist()
