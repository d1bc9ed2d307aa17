"""Runs the model over windows."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

from tunebook.data import Rows, evaluation_batches, open_inputs
from tunebook.hardware import ranks
from tunebook.training import evaluating

from ..config import Config
from ..data import Windows
from ..inputs.entities import Linker
from ..inputs.features import build_features
from ..inputs.reader import question_reader
from ..scores.decode import WindowResult, decode_window
from .loading import Loaded
from .pretrained import Pretrained


def read_windows(loaded: Loaded, dataset: Windows, config: Config) -> list[list[WindowResult]]:
    """For each question, the results of its windows. Every rank must call this."""
    results, span_logits = {}, loaded.span_logits()
    with evaluating(loaded.model, loaded.dtype) as device:
        for micro_batch in evaluation_batches(dataset, config):
            logits = span_logits(dataset.collate(micro_batch.samples, device)[0]).cpu()
            for row, window in enumerate(micro_batch.samples):
                context = dataset.records[window.question].context
                results[window.index] = decode_window(
                    window, context, logits[:, row], config.max_answer_length, config.n_best, config.top_k or 0
                )
    return [[*own] for _, own in groupby(ranks.gather_by_index(results).values(), key=lambda result: result.question)]


def windows_in_memory(
    values: Iterable[dict[str, Any]], pretrained: Pretrained, linker: Linker | None, config: Config
) -> Windows:
    """Of rows that no file holds, and that are not worth caching."""
    rows = Rows.from_values(Path("input"), enumerate(values, start=1), fingerprint="")
    records = open_inputs(config, question_reader(config, "nothing", pretrained.fit(config)), rows)
    features, _ = build_features(records, pretrained, linker, config)
    return Windows(records, pretrained, config, training=False, features=features)
