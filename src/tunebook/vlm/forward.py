"""Samples as one input of the model: joined end to end, or padded if the model cannot take that."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from tunebook.hardware.memory import to_device
from tunebook.model.parallel import compute_device
from tunebook.vlm.inputs.images import own_token_inputs, token_inputs
from tunebook.vlm.inputs.samples import TextSample, position_ids
from tunebook.vlm.kernels.packing import is_packing
from tunebook.vlm.parallel.context_parallel import Context, HeadCache, attend_across_ranks, context_of

ELSEWHERE = -1  # on another rank, under context parallelism


def model_inputs(model: PreTrainedModel, samples: Sequence[TextSample], dtype: torch.dtype) -> dict[str, Any]:
    if context := context_of(model):
        return spread_inputs(model, context, samples, dtype)
    if is_packing(model):
        return packed_inputs(model, samples, dtype)
    device = compute_device(model)
    input_ids = pad_sequence([sample.input_ids for sample in samples], batch_first=True)
    mask = pad_sequence([torch.ones_like(sample.input_ids) for sample in samples], batch_first=True)
    positions = pad_sequence([sample.positions.T for sample in samples], batch_first=True).permute(2, 0, 1)
    return token_inputs(model, samples, input_ids, dtype) | {
        "position_ids": to_device(position_ids(positions), device),
        "attention_mask": to_device(mask, device),
        "use_cache": False,
    }


def packed_inputs(model: PreTrainedModel, samples: Sequence[TextSample], dtype: torch.dtype) -> dict[str, Any]:
    positions = torch.cat([sample.positions for sample in samples], dim=1)
    return token_inputs(model, samples, torch.cat([sample.input_ids for sample in samples])[None], dtype) | {
        "position_ids": to_device(position_ids(positions[:, None]), compute_device(model)),
        "segment_lengths": [len(sample.input_ids) for sample in samples],
        "use_cache": False,
    }


def spread_inputs(
    model: PreTrainedModel,
    context: Context,
    samples: Sequence[TextSample],
    dtype: torch.dtype,
    cache: HeadCache | None = None,
) -> dict[str, Any]:
    """This rank's part of `packed_inputs`. The padding is a segment of its own."""
    lengths = [len(sample.input_ids) for sample in samples]
    own, padding = context.own_tokens(sum(lengths)), -sum(lengths) % context.group.size()
    input_ids = functional.pad(torch.cat([sample.input_ids for sample in samples]), (0, padding))
    positions = functional.pad(torch.cat([sample.positions for sample in samples], dim=1), (0, padding))
    return own_token_inputs(model, samples, input_ids, dtype, own, context.split_pictures) | {
        "position_ids": to_device(position_ids(positions[:, None, own.start : own.stop]), compute_device(model)),
        "segment_lengths": lengths + [padding] * (padding > 0),
        "across_ranks": partial(attend_across_ranks, context.group, cache),
        "use_cache": False,
    }


def token_rows(model: PreTrainedModel, samples: Sequence[TextSample]) -> torch.Tensor:
    """For each token of the samples, its row in the model's flattened activations, or ELSEWHERE. On the host."""
    lengths = torch.tensor([len(sample.input_ids) for sample in samples])
    if not is_packing(model):
        return (torch.arange(int(lengths.max())) < lengths[:, None]).flatten().nonzero()[:, 0]
    rows = torch.arange(int(lengths.sum()))
    own = context.own_tokens(len(rows)) if (context := context_of(model)) else range(len(rows))
    return torch.where((own.start <= rows) & (rows < own.stop), rows - own.start, ELSEWHERE)
