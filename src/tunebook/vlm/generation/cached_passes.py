"""The two passes of generation over a packed row: prompts into the cache, and new tokens after them.

Every rank must make the same passes. Under context parallelism a rank caches only its own heads.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.nn import functional
from transformers import PreTrainedModel

from tunebook.hardware.memory import to_device
from tunebook.model.parallel import compute_device
from tunebook.model.wrappers import language_backbone
from tunebook.vlm.forward import ELSEWHERE, layout_inputs, model_inputs, own_rows
from tunebook.vlm.generation.slots import SlotCache, Span
from tunebook.vlm.inputs.samples import TextSample, prompt_of
from tunebook.vlm.kernels.packing import is_packing, segment_attention
from tunebook.vlm.objectives.loss import loss_and_logits
from tunebook.vlm.parallel.context_parallel import context_of


def takes_slots(model: PreTrainedModel) -> bool:
    """Otherwise only the model's own attention will do."""
    backbone: Any = language_backbone(model)
    return is_packing(model) and backbone.config._attn_implementation != "eager"


def run_prompts(
    model: PreTrainedModel,
    samples: Sequence[TextSample],
    dtype: torch.dtype,
    cache: SlotCache,
    slots: dict[int, int],
    *,
    scored: bool,
) -> torch.Tensor:
    """The logits [slots, V] after the prompts that have a slot, by their place in `samples`.

    If `scored`, the references follow their prompts in the same pass, and each sample gets its `loss`.
    """
    samples = samples if scored else [*map(prompt_of, samples)]
    starts = [0, *accumulate(len(sample.input_ids) for sample in samples)]
    spans = {place: Span(slot, 0, samples[place].prompt_length) for place, slot in slots.items()}
    ends = [starts[place] + span.tokens - 1 for place, span in spans.items()]
    inputs = model_inputs(model, samples, dtype) | {"attend_through": cache.filling(spans)}
    return _logits(model, inputs, own_rows(model, starts[-1])[ends], samples if scored else None)


def run_tokens(
    model: PreTrainedModel,
    cache: SlotCache,
    spans: Sequence[Span],
    tokens: torch.Tensor,
    positions: torch.Tensor,
    wanted: slice = slice(None),
) -> torch.Tensor:
    """The logits after the `wanted` ones of the spans' tokens [T], which are on the device. Positions: [axes, T]."""
    context, count = context_of(model), len(tokens)
    own = context.own_tokens(count) if context else range(count)
    inputs = layout_inputs(model, positions, [count]) | {
        "input_ids": functional.pad(tokens, (0, max(0, own.stop - count)))[None, own.start : own.stop],
        "attend_through": cache.continuing(spans, compute_device(model)),
    }
    return _logits(model, inputs, own_rows(model, count)[wanted])


def run_idle(model: PreTrainedModel, cache: SlotCache) -> None:
    """For a rank without rows, whose weights the others need."""
    nothing = torch.zeros(1, dtype=torch.long)
    run_tokens(model, cache, [], to_device(nothing, compute_device(model)), nothing[None])


def _logits(
    model: PreTrainedModel, inputs: dict[str, Any], rows: torch.Tensor, scored: Sequence[TextSample] | None = None
) -> torch.Tensor:
    device, places = compute_device(model), (rows != ELSEWHERE).nonzero()[:, 0]
    own = to_device(rows[places], device)
    with segment_attention(model):
        if scored:
            logits = loss_and_logits(model, scored, inputs, own)[1]
        else:
            are_all_needed = len(own) == inputs["input_ids"].shape[1]
            logits = model(**inputs, logits_to_keep=own, needed_rows=None if are_all_needed else own).logits[0]
    context = context_of(model)
    return context.join(logits.float(), to_device(places, device), len(rows)) if context else logits
