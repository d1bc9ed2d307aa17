"""A tokenised sample, and several of them as one model input."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from tunebook.core.data.samples import MicroBatch, Sample

STAND_IN = -1
# In a sample's media: the tower's cached output [image tokens, H], in place of the pixels.
FEATURES = "features"


@dataclass(kw_only=True)
class TextSample(Sample):
    input_ids: torch.Tensor  # [T]
    supervised: torch.Tensor  # [T], true where the token is a target
    positions: torch.Tensor  # [axes, T]: one axis, or three for multimodal rotary positions
    prompt_length: int  # the tokens before the last answer
    media: dict[str, torch.Tensor] = field(default_factory=dict)  # model inputs that join along dimension 0

    def __post_init__(self) -> None:
        self.branches = self.branches or tower_branches(self.media)


StandIn = Callable[[frozenset[str]], TextSample]


def with_stand_in(micro_batch: MicroBatch[TextSample], stand_in: StandIn) -> list[TextSample]:
    """The samples, followed if need be by an unsupervised one that takes the branches which only other ranks take.

    Sharded modules gather their weights together, so a rank that skipped one would hang the job.
    """
    own = frozenset[str]().union(*(sample.branches for sample in micro_batch.samples))
    if micro_batch.samples and own >= micro_batch.branches:
        return micro_batch.samples
    return [*micro_batch.samples, stand_in(micro_batch.branches - own)]


def join_media(parts: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    by_name = defaultdict(list)
    for part in parts:
        for name, value in part.items():
            by_name[name].append(value)
    return {name: torch.cat(values) if len(values) > 1 else values[0] for name, values in by_name.items()}


def tower_branches(media: Mapping[str, torch.Tensor]) -> frozenset[str]:
    """The tower runs once for each input of pixels."""
    return frozenset(name for name, value in media.items() if value.is_floating_point() and name != FEATURES)


def position_ids(positions: torch.Tensor) -> torch.Tensor:
    """[axes, B, T] as transformers takes it: without the first dimension if there is one axis."""
    return positions[0] if len(positions) == 1 else positions
