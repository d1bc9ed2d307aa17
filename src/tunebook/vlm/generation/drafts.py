"""Guesses a row's next tokens: those that followed its last ones in a hint, or earlier in its output."""

from collections import Counter, defaultdict
from collections.abc import Sequence

MOST_GUESSED = 12
LONGEST_MATCH = 8  # A longer one is no surer.
MOST_PLACES = 256  # of one token, the last ones


class Drafter:
    """It learns how often its guesses hold from every token, so guesses that fail need not be tried to be dropped."""

    def __init__(self, hint: Sequence[int]) -> None:
        self._text: list[int] = []  # the hint, and then the output
        self._places: dict[int, list[int]] = defaultdict(list)
        for token in hint:
            self._append(token)
        self._hint_length = len(hint)
        self._matches: dict[int, int] = {}  # by the place that follows: how many of the last tokens stand before it
        self._best: int | None = None
        self._cursor = 0  # where the output last followed the hint
        self._tries, self._hits = Counter[tuple[bool, int]](), Counter[tuple[bool, int]]()

    def guess(self, output: list[int], least_chance: float) -> tuple[list[int], float]:
        """Each of which will be reached and hold with at least that chance, and how many are expected to."""
        for token in output[len(self._text) - self._hint_length :]:
            self._note(token)
        if self._best is None:
            return [], 0
        guessed: list[int] = []
        chance, expected, match = 1.0, 0.0, self._matches[self._best]
        while len(guessed) < MOST_GUESSED and (place := self._best + len(guessed)) != self._end_of_hint(self._best):
            if (chance := chance * self._chance(self._kind(self._best, match + len(guessed)))) < least_chance:
                break
            # A repetition goes on into its own guesses.
            guessed.append(self._text[place] if place < len(self._text) else guessed[place - len(self._text)])
            expected += chance
        return guessed, expected

    def _end_of_hint(self, place: int) -> int | None:
        return self._hint_length if place < self._hint_length else None

    def _kind(self, place: int, match: int) -> tuple[bool, int]:
        return place < self._hint_length, min(match, LONGEST_MATCH)

    def _chance(self, kind: tuple[bool, int]) -> float:
        """Until it is known, a longer match counts as surer."""
        assumed = kind[1] / (kind[1] + 2)
        return (self._hits[kind] + 2 * assumed) / (self._tries[kind] + 2)

    def _append(self, token: int) -> None:
        self._places[token].append(len(self._text))
        self._text.append(token)

    def _note(self, token: int) -> None:
        if self._best is not None:
            kind = self._kind(self._best, self._matches[self._best])
            self._tries[kind] += 1
            self._hits[kind] += self._text[self._best] == token
        self._matches = {place + 1: self._matches.get(place, 0) + 1 for place in self._places[token][-MOST_PLACES:]}
        self._append(token)
        self._best = max(self._matches, key=self._rank, default=None)
        if self._best is not None and self._best < self._hint_length and self._matches[self._best] > 2:
            self._cursor = self._best

    def _rank(self, place: int) -> tuple[int, bool, int]:
        """Of equal matches: the next one in the hint, since pages are read in order, and else the latest."""
        is_ahead = self._cursor <= place < self._hint_length
        return self._matches[place], is_ahead, -place if is_ahead else place
