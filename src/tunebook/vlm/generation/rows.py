"""What to generate, and one output while it is being written."""

import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import torch

from tunebook.core.seeds import derive_seed
from tunebook.settings.language import SamplingSettings
from tunebook.vlm.generation.ban import Ban
from tunebook.vlm.generation.grammar import Follower, Grammar
from tunebook.vlm.inputs.samples import STAND_IN, TextSample

# Takes the tokens written so far [B, n] and the next scores [B, V]; transformers' logits processors fit.
ScoreFilter = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
# Sees a sample and its tokens so far after each new one, and returns whether to give it up.
Watch = Callable[[TextSample, list[int]], bool]


@dataclass(frozen=True)
class Generated:
    tokens: list[int]  # without the stop token
    stopped: bool  # false if it reached the length cap, or was given up
    # Of each token and the stop token, as the model gave them: before any filter or temperature.
    log_probabilities: list[float] = field(default_factory=list, compare=False)
    stop_token: int | None = field(default=None, compare=False)

    @property
    def with_stop_token(self) -> list[int]:
        return self.tokens if self.stop_token is None else [*self.tokens, self.stop_token]

    @property
    def confidence(self) -> float:
        """The geometric mean of its tokens' probabilities."""
        return math.exp(sum(self.log_probabilities) / max(1, len(self.log_probabilities)))


@dataclass(frozen=True, kw_only=True)
class SecondTry(Generated):
    first_try: Generated


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """The options of `generate`."""

    stop_tokens: Collection[int]
    max_new_tokens: int
    sampling: SamplingSettings | None = None
    likeliest_first: bool = False  # Of a sample's copies, the first is then greedy.
    score_filter: ScoreFilter | None = None
    watch: Watch | None = None  # It does not see a second try.
    ban: Ban | None = None
    # Given an output that did not stop: the ban for a second try, or None for no second try.
    retry: Callable[[list[int]], Ban | None] | None = None
    # Tokens that a sample's output may repeat, such as a PDF's text layer. They change the time, not the output.
    hint: Callable[[TextSample], Sequence[int]] | None = None
    drafts: bool = True
    grammar: Grammar | None = None
    forbidden: Sequence[int] = ()  # tokens
    tempered: bool = False  # Log-probabilities are then those at the temperature.


@dataclass(eq=False)
class Row:
    """A sample's draws depend on the seed, its index and its draw alone, not on its batch, its rank or the device."""

    sample: TextSample
    decoding: Decoding
    place: int  # of its sample,
    among: int  # which came with so many
    draw: int  # how many of its sample's copies came before it
    ban: Ban | None
    first_try: Generated | None = None

    def __post_init__(self) -> None:
        self.tokens: list[int] = []
        self.log_probabilities: list[float] = []
        self.stopped = self.done = False
        self._stop_token: int | None = None
        self.follower = self.decoding.grammar and Follower(self.decoding.grammar, self.sample)
        sampling, draw = self.decoding.sampling, self.draw - self.decoding.likeliest_first
        self.temperature = sampling.temperature if sampling and draw >= 0 else 0.0
        seed = derive_seed(sampling.seed if sampling else 0, "sampling", self.sample.index, *[draw] * (draw > 0))
        self._stream = random.Random(seed)
        self._uniforms: list[float] = []

    def uniform(self, place: int) -> float:
        """The random number that decides its token at this place, however often a draft asks for it."""
        while len(self._uniforms) <= place:
            self._uniforms.append(self._stream.random())
        return self._uniforms[place]

    def take(self, token: int, log_probability: float) -> None:
        decoding = self.decoding
        self.log_probabilities.append(log_probability)
        if token in decoding.stop_tokens:
            self.stopped, self.done, self._stop_token = True, True, token
            return
        self.tokens.append(token)
        if self.follower:
            self.follower.take(token)
        is_given_up = decoding.watch and not self.first_try and decoding.watch(self.sample, self.tokens)
        self.done = bool(is_given_up) or len(self.tokens) >= decoding.max_new_tokens

    def second_try(self) -> "Row | None":
        """Of one that is done, if it needs one."""
        if self.stopped or self.first_try or not self.decoding.retry or not (ban := self.decoding.retry(self.tokens)):
            return None
        return replace(self, ban=ban, first_try=self.output())

    def output(self) -> Generated:
        parts = self.tokens, self.stopped, self.log_probabilities, self._stop_token
        return SecondTry(*parts, first_try=self.first_try) if self.first_try else Generated(*parts)


def rows_for(samples: Sequence[TextSample], decoding: Decoding) -> list[Row]:
    """Dummy samples get none."""
    rows, draws = [], Counter[int]()
    for place, sample in enumerate(samples):
        if sample.index != STAND_IN:
            rows.append(Row(sample, decoding, place, len(samples), draws[sample.index], decoding.ban))
            draws[sample.index] += 1
    return rows
