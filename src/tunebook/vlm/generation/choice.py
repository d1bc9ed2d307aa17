"""From logits to tokens, without waiting for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import TopPLogitsWarper

from tunebook.hardware.memory import to_device
from tunebook.vlm.generation.ban import NO_TOKEN, Ban
from tunebook.vlm.generation.rows import Decoding, Row

HIGHEST_UNIFORM = 1 - 1e-6  # fp32 would round a higher one to 1, which no token reaches


class Spot(NamedTuple):
    """A row's next token, after its first `written` tokens and then the `guessed` ones."""

    row: Row
    written: int
    guessed: list[int]


class Choices:
    """The tokens of some passes in a row. They stay on the device until `hand_over`."""

    def __init__(self, spots: Sequence[Spot], decoding: Decoding) -> None:
        self._spots, self._decoding = spots, decoding
        self._tokens: list[torch.Tensor] = []
        self._log_probabilities: list[torch.Tensor] = []

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        """[spots] from [spots, V]"""
        scores = logits = logits.float()
        if self._decoding.score_filter:
            scores = self._filtered(scores)
        if forbidden := [token for token in self._decoding.forbidden if 0 <= token < scores.shape[1]]:
            scores = scores.index_fill(1, to_device(torch.tensor(forbidden), scores.device), -torch.inf)
        if followers := [spot.row.follower for spot in self._spots if spot.row.follower]:
            allowed = torch.from_numpy(np.stack([follower.allowed(scores.shape[1]) for follower in followers]))
            scores = scores.masked_fill(~to_device(allowed, scores.device), -torch.inf)
        for ban in filter(None, {spot.row.ban for spot in self._spots}):
            left = self._without_repeats(scores, ban)
            # A grammar may leave nothing but a repeat.
            scores = torch.where(left.isfinite().any(dim=1, keepdim=True), left, scores) if followers else left
        tokens = self._draw(scores) if any(spot.row.temperature for spot in self._spots) else scores.argmax(dim=1)
        self._tokens.append(tokens)
        if self._decoding.tempered and self._decoding.sampling:
            logits = logits / self._decoding.sampling.temperature
        self._log_probabilities.append(logits.log_softmax(dim=1).gather(1, tokens[:, None])[:, 0])
        return tokens

    def hand_over(self) -> None:
        """Gives each row its tokens, up to its end or its first wrong guess. This is the one wait for the device."""
        both = [torch.stack(self._tokens, dim=1).float(), torch.stack(self._log_probabilities, dim=1)]
        for (row, written, guessed), own in zip(self._spots, torch.stack(both, dim=2).tolist(), strict=True):
            for token, log_probability in own if row.tokens[written:] == guessed else ():
                if not row.done:
                    row.take(int(token), log_probability)

    def _filtered(self, scores: torch.Tensor) -> torch.Tensor:
        """The filter sees every sample in its own row, so all must be at the same token."""
        assert self._decoding.score_filter
        rows = [spot.row for spot in self._spots]
        places, count = torch.tensor([row.place for row in rows]), rows[0].among
        written = torch.full((count, len(rows[0].tokens)), min(self._decoding.stop_tokens))
        written[places] = torch.tensor([row.tokens for row in rows], dtype=torch.long)
        places, written = to_device(places, scores.device), to_device(written, scores.device)
        whole = scores.new_zeros(count, scores.shape[1]).index_copy(0, places, scores)
        return self._decoding.score_filter(written, whole)[places]

    def _without_repeats(self, scores: torch.Tensor, ban: Ban) -> torch.Tensor:
        banned = {number: spot for number, spot in enumerate(self._spots) if spot.row.ban == ban}
        known = [
            ([NO_TOKEN] * ban.window + spot.row.tokens[-ban.window :] + spot.guessed)[-ban.window :]
            for spot in banned.values()
        ]
        places, recent = (to_device(torch.tensor(each), scores.device) for each in ([*banned], known))
        recent = torch.cat([recent, *(tokens[places, None] for tokens in self._tokens)], dim=1)[:, -ban.window :]
        return scores.index_add(0, places, ban.penalties(recent, scores.shape[1]))

    def _draw(self, scores: torch.Tensor) -> torch.Tensor:
        """The first token at which the probabilities add up to more than the spot's random number."""
        assert self._decoding.sampling
        own = [
            (row.temperature, min(row.uniform(written + len(guessed) + len(self._tokens)), HIGHEST_UNIFORM))
            for row, written, guessed in self._spots
        ]
        temperatures, uniforms = to_device(torch.tensor(own), scores.device).split(1, dim=1)
        best, likeliest = scores.max(dim=1, keepdim=True)
        scores = (scores - best).div_(temperatures.masked_fill(temperatures == 0, 1))
        if (top_p := self._decoding.sampling.top_p) < 1:
            scores = TopPLogitsWarper(top_p)(likeliest, scores)
        totals = (weights := scores.exp_()).cumsum(dim=1)
        # A parallel sum may round a total up at a token without any weight.
        drawn = ((totals > uniforms * totals[:, -1:]) & (weights > 0)).byte().argmax(dim=1)
        return torch.where(temperatures[:, 0] == 0, likeliest[:, 0], drawn)


def next_spots(rows: Sequence[Row]) -> list[Spot]:
    return [Spot(row, len(row.tokens), []) for row in rows]
