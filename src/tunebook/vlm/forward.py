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
from tunebook.vlm.inputs.samples import TextSample, borrowed_tokens, position_ids
from tunebook.vlm.kernels.packing import is_packing, shares_prompts
from tunebook.vlm.kernels.shared_prompts import attend_after_prompts
from tunebook.vlm.parallel.context_parallel import attend_across_ranks, context_of

ELSEWHERE = -1  # on another rank, under context parallelism


def model_inputs(model: PreTrainedModel, samples: Sequence[TextSample], dtype: torch.dtype) -> dict[str, Any]:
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
    """Under context parallelism, this rank's part."""
    pairs = [*zip(samples, borrowed := _borrowed(model, samples), strict=True)]
    input_ids = torch.cat([sample.input_ids[count:] for sample, count in pairs])
    positions = torch.cat([sample.positions[:, count:] for sample, count in pairs], dim=1)
    layout = layout_inputs(model, positions, [len(sample.input_ids) - count for sample, count in pairs])
    if any(borrowed):
        layout["attend_through"] = partial(attend_after_prompts, borrowed)
        samples = [sample for sample, count in pairs if not count]
    if not (context := context_of(model)):
        return token_inputs(model, samples, input_ids[None], dtype) | layout
    own, padded = context.own_tokens(len(input_ids)), functional.pad(input_ids, (0, context.padding(len(input_ids))))
    return own_token_inputs(model, samples, padded, dtype, own, context.split_pictures) | layout


def _borrowed(model: PreTrainedModel, samples: Sequence[TextSample]) -> list[int]:
    return borrowed_tokens(samples) if shares_prompts(model) else [0] * len(samples)


def layout_inputs(model: PreTrainedModel, positions: torch.Tensor, lengths: list[int]) -> dict[str, Any]:
    """For a packed row with these positions [axes, T]. Padding for context parallelism is a segment of its own."""
    inputs: dict[str, Any] = {"segment_lengths": lengths, "use_cache": False}
    if context := context_of(model):
        own, padding = context.own_tokens(sum(lengths)), context.padding(sum(lengths))
        positions = functional.pad(positions, (0, padding))[:, own.start : own.stop]
        inputs["segment_lengths"] = lengths + [padding] * (padding > 0)
        inputs["across_ranks"] = partial(attend_across_ranks, context.group)
    return inputs | {"position_ids": to_device(position_ids(positions[:, None]), compute_device(model))}


def token_rows(model: PreTrainedModel, samples: Sequence[TextSample]) -> torch.Tensor:
    """For each token of the samples, its row in the model's flattened activations, or ELSEWHERE. On the host.

    The copies of a shared prompt have the same rows.
    """
    lengths = torch.tensor([len(sample.input_ids) for sample in samples])
    if not is_packing(model):
        return (torch.arange(int(lengths.max())) < lengths[:, None]).flatten().nonzero()[:, 0]
    rows, whole, end = [], 0, 0
    for length, count in zip(lengths.tolist(), _borrowed(model, samples), strict=True):
        whole = whole if count else end
        rows += [torch.arange(whole, whole + count), torch.arange(end, end := end + length - count)]
    return own_rows(model, end)[torch.cat(rows)]


def own_rows(model: PreTrainedModel, tokens: int) -> torch.Tensor:
    """The same for a packed row of so many."""
    rows = torch.arange(tokens)
    own = context.own_tokens(tokens) if (context := context_of(model)) else range(tokens)
    return torch.where((own.start <= rows) & (rows < own.stop), rows - own.start, ELSEWHERE)
