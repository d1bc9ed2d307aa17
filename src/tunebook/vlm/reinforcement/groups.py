"""A prompt's outputs, and the samples and micro-batches that they are trained as."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import torch

from tunebook.data.samples import MicroBatch
from tunebook.data.sampling import Limits, pack
from tunebook.hardware import ranks
from tunebook.settings.common import BatchSettings
from tunebook.vlm.generation.rows import Generated
from tunebook.vlm.inputs.samples import TextSample, tokens_run


@dataclass(kw_only=True)
class Draw(TextSample):
    """A prompt with one output, all of whose tokens are supervised."""

    advantage: float = 0.0
    as_sampled: Sequence[float] = ()  # its tokens' log-probabilities
    in_reference: torch.Tensor | None = None  # the same


@dataclass
class Group:
    prompt: TextSample
    outputs: list[Generated]
    texts: list[str]  # without any reasoning
    scores: list[dict[str, float]] = field(init=False)
    rewards: np.ndarray = field(init=False)
    advantages: np.ndarray = field(init=False)

    @property
    def is_even(self) -> bool:
        """Then it has nothing to teach."""
        return bool((self.rewards == self.rewards[0]).all())

    @property
    def tokens(self) -> int:
        return sum(len(output.with_stop_token) for output in self.outputs)

    def draws(self) -> list[Draw]:
        key, draws = object(), []
        for output, advantage in zip(self.outputs, self.advantages, strict=True):
            draws.append(draw := continued(self.prompt, output.with_stop_token, key))
            draw.advantage, draw.as_sampled = 0.0 if self.is_even else float(advantage), output.log_probabilities
        return draws


def continued(prompt: TextSample, tokens: Sequence[int], prompt_key: object) -> Draw:
    """Whatever answer the sample has is left out."""
    length, positions = prompt.prompt_length, prompt.positions[:, : prompt.prompt_length]
    # Text goes on from the largest position so far, on every axis.
    later = (positions.max() + 1 + torch.arange(len(tokens))).expand(len(positions), -1)
    return Draw(
        index=prompt.index,
        tokens=length + len(tokens),
        count=len(tokens),
        input_ids=torch.cat([prompt.input_ids[:length], torch.tensor(tokens, dtype=torch.long)]),
        supervised=torch.arange(length + len(tokens)) >= length,
        positions=torch.cat([positions, later], dim=1),
        prompt_length=length,
        prompt_key=prompt_key,
        media=prompt.media,
    )


def pack_groups(
    groups: Sequence[Sequence[Draw]], config: BatchSettings, *, shared: bool, padded: bool
) -> list[list[Draw]]:
    """With `shared` prompts, a group stays together as far as a micro-batch has room."""
    most_tokens, most_draws = config.token_limit(), config.micro_batch_size
    parts = [part for group in groups for part in _split(group, most_tokens, most_draws if shared else 1)]
    limits = Limits((most_draws and (1 if shared else most_draws)) or len(parts), most_tokens)
    packed = pack([*map(tokens_run, parts)], limits, padded=padded, in_order=not config.balance)
    return [[draw for place in sorted(members) for draw in parts[place]] for members in packed]


def _split(group: Sequence[Draw], most_tokens: int | None, most_draws: int | None) -> Iterator[list[Draw]]:
    part: list[Draw] = []
    for draw in group:
        if part and (len(part) == most_draws or (most_tokens and tokens_run([*part, draw]) > most_tokens)):
            yield part
            part = []
        part.append(draw)
    yield from filter(None, [part])


def agree_on(own: list[list[Draw]]) -> list[MicroBatch[TextSample]]:
    """All ranks make as many forward passes as the busiest, through the same branches. Every rank must call this."""
    none = frozenset[str]()
    by_rank = ranks.gather([none.union(*(draw.branches for draw in draws)) for draws in own])
    branches = [none.union(*taken) for taken in zip_longest(*by_rank, fillvalue=none)]
    return [MicroBatch([*(draws or ())], taken) for draws, taken in zip_longest(own, branches)]
