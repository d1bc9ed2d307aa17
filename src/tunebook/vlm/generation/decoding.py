"""`generate`: the outputs for a list of samples."""

from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

import torch
from transformers import PreTrainedModel

from tunebook.settings.language import SamplingSettings
from tunebook.vlm.generation.cached_passes import takes_slots
from tunebook.vlm.generation.engine import Engine
from tunebook.vlm.generation.padded import generate_padded
from tunebook.vlm.generation.rows import Decoding, Generated, ScoreFilter, Watch
from tunebook.vlm.inputs.samples import TextSample


def generate(
    model: PreTrainedModel,
    samples: Sequence[TextSample],
    dtype: torch.dtype,
    *,
    stop_tokens: Collection[int],
    max_new_tokens: int,
    score_filter: ScoreFilter | None = None,
    sampling: SamplingSettings | None = None,
    watch: Watch | None = None,
    **further: Any,
) -> list[Generated]:
    """Continues each sample's prompt, greedily unless `sampling` has a temperature. Dummy samples get no tokens.

    Copies of a sample are its draws, and share its prompt's pass. `Decoding` lists the `further` options.
    Every rank must call this, inside `evaluating`.
    """
    options = {"score_filter": score_filter, "sampling": sampling, "watch": watch, **further}
    decoding = Decoding(stop_tokens=stop_tokens, max_new_tokens=max_new_tokens, **options)
    if takes_slots(model):
        engine = Engine(model, dtype, decoding, len(samples))
        rows = [*chain(*engine.add(samples), *engine.finish())]
    else:
        rows = generate_padded(model, samples, dtype, decoding)
    outputs = {row.place: row.output() for row in rows}
    return [outputs.get(place) or Generated([], stopped=True) for place in range(len(samples))]
