"""A tokenised sample, and several of them as one model input."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from tunebook.data.samples import MicroBatch, Sample

STAND_IN = -1
# In a sample's media: the vision encoder's cached output [image tokens, H], in place of the pixels.
FEATURES = "features"


@dataclass(kw_only=True)
class TextSample(Sample):
    input_ids: torch.Tensor  # [T]
    supervised: torch.Tensor  # [T], true where the token is a target
    positions: torch.Tensor  # [axes, T]: one axis, or three for multimodal rotary positions
    prompt_length: int  # the tokens before the last answer
    media: dict[str, torch.Tensor] = field(default_factory=dict)  # model inputs that join along dimension 0
    # In a preference pair, whose `tokens` count both answers: the sample with the rejected one, without its media.
    rejected: "TextSample | None" = None
    # Neighbours in a micro-batch that have the same key have the same prompt and media, which then run once.
    prompt_key: object = None
    # Set by the vision cache: its key for the media, and what takes their features once they are computed.
    media_key: str = ""
    keep_features: Callable[[torch.Tensor], None] | None = None

    def __post_init__(self) -> None:
        self.branches = self.branches or vision_branches(self.media)


MakeDummy = Callable[[frozenset[str]], TextSample]


def prompt_of(sample: TextSample) -> TextSample:
    """For a pass that scores nothing."""
    length = sample.prompt_length
    return replace(sample, input_ids=sample.input_ids[:length], positions=sample.positions[:, :length])


def paired(chosen: TextSample, rejected: TextSample, *, training: bool) -> TextSample:
    """One sample, so that both answers reach the same forward pass. Each pair weighs the same in training."""
    notes = dict.fromkeys(chosen.notes + rejected.notes)
    if chosen.input_ids.equal(rejected.input_ids):
        notes["has the same tokens in its chosen and its rejected answer"] = None
    return replace(
        chosen,
        rejected=replace(rejected, media={}),
        tokens=chosen.tokens + rejected.tokens,
        cut_tokens=chosen.cut_tokens + rejected.cut_tokens,
        count=1 if training else chosen.count,
        notes=tuple(notes),
    )


def both_answers(samples: Sequence[TextSample]) -> list[TextSample]:
    """Each pair becomes two samples, the chosen first. Their media are encoded once, and so is a prompt they share."""
    found = []
    for sample in samples:
        if not (rejected := sample.rejected):
            found.append(sample)
            continue
        ends_in_answer = all(each.prompt_length < len(each.input_ids) for each in (sample, rejected))
        key = object() if ends_in_answer and prompt_of(sample).input_ids.equal(prompt_of(rejected).input_ids) else None
        found.append(replace(sample, rejected=None, tokens=sample.tokens - rejected.tokens, prompt_key=key))
        found.append(replace(rejected, media=sample.media, prompt_key=key))
    return found


def borrowed_tokens(samples: Sequence[TextSample]) -> list[int]:
    """Of each one's first tokens, how many the sample before it has brought already."""
    keys = [None, *(sample.prompt_key for sample in samples)]
    return [
        each.prompt_length * (key is not None and each.prompt_key is key)
        for each, key in zip(samples, keys, strict=False)
    ]


def tokens_run(samples: Sequence[TextSample]) -> int:
    return sum(sample.tokens for sample in samples) - sum(borrowed_tokens(samples))


def with_stand_in(micro_batch: MicroBatch[TextSample], stand_in: MakeDummy) -> list[TextSample]:
    """The samples, followed if need be by an unsupervised one that takes the branches which only other ranks take.

    Sharded modules gather their weights together, so a rank that skipped one would hang the job.
    """
    own = frozenset[str]().union(*(sample.branches for sample in micro_batch.samples))
    if micro_batch.samples and own >= micro_batch.branches:
        return micro_batch.samples
    return [*micro_batch.samples, stand_in(micro_batch.branches - own)]


def can_join(parts: Sequence[Mapping[str, torch.Tensor]]) -> bool:
    """Not if a processor has padded each part to its own number of tiles."""
    shapes = {(name, value.shape[1:]) for part in parts for name, value in part.items()}
    return len(shapes) == len(dict(shapes))


def join_media(parts: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    by_name = defaultdict(list)
    for part in parts:
        for name, value in part.items():
            by_name[name].append(value)
    return {name: torch.cat(values) if len(values) > 1 else values[0] for name, values in by_name.items()}


def vision_branches(media: Mapping[str, torch.Tensor]) -> frozenset[str]:
    """The vision encoder runs once for each input of pixels."""
    return frozenset(name for name, value in media.items() if value.is_floating_point() and name != FEATURES)


def position_ids(positions: torch.Tensor) -> torch.Tensor:
    """[axes, B, T] as transformers takes it: without the first dimension if there is one axis."""
    return positions[0] if len(positions) == 1 else positions
