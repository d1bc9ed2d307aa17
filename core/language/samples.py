"""A tokenised sample, and several of them as one model input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tunebook.core.data.batches import MicroBatch, Sample

STAND_IN = -1


@dataclass(kw_only=True)
class TextSample(Sample):
    input_ids: torch.Tensor  # [T]
    supervised: torch.Tensor  # [T], true where the token is a target
    positions: torch.Tensor  # [axes, T]: one axis, or three for multimodal rotary positions
    prompt_length: int  # the tokens before the last answer
    media: dict[str, torch.Tensor] = field(default_factory=dict)  # model inputs that join along dimension 0


StandIn = Callable[[frozenset[str]], TextSample]


def with_stand_in(micro_batch: MicroBatch[TextSample], stand_in: StandIn) -> list[TextSample]:
    """The samples, followed if need be by an unsupervised one that takes the branches which only other ranks take.

    Sharded modules gather their weights together, so a rank that skipped one would hang the job.
    """
    own = frozenset[str]().union(*(sample.branches for sample in micro_batch.samples))
    if micro_batch.samples and own >= micro_batch.branches:
        return micro_batch.samples
    return [*micro_batch.samples, stand_in(micro_batch.branches - own)]


def media_inputs(samples: Sequence[TextSample], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    inputs = {}
    for name in dict.fromkeys(name for sample in samples for name in sample.media):
        joined = torch.cat([sample.media[name] for sample in samples if name in sample.media])
        inputs[name] = joined.to(device, dtype if joined.is_floating_point() else joined.dtype, non_blocking=True)
    return inputs


def position_ids(positions: torch.Tensor) -> torch.Tensor:
    """[axes, B, T] as transformers takes it: without the first dimension if there is one axis."""
    return positions[0] if len(positions) == 1 else positions
