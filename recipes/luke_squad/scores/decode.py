"""From a window's scores to spans of its passage, and from all of a question's windows to its answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from ..data import Window

USUAL_LENGTH = 30  # tokens, the published limit
# Without a limit, a longer span must win by this much. A narrow win joins one candidate's start to another's end.
LONG_SPAN_MARGIN = 2.0


@dataclass(frozen=True)
class Span:
    score: float  # the start's logit plus the end's
    start: int  # characters in the context
    end: int

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end


@dataclass(frozen=True)
class WindowResult:
    question: int
    spans: list[Span]
    places: list[Span]  # the best spans that do not overlap
    null_score: float  # of pointing at the first token


def decode_window(
    window: Window, context: str, logits: torch.Tensor, max_length: int | None, n_best: int, places: int = 0
) -> WindowResult:
    """`logits` is [2, T]. The spans are the best of all in the passage with at most `max_length` tokens."""
    offsets = torch.from_numpy(window.offsets)
    passage = logits[:, window.passage_at : window.passage_at + len(offsets)]
    starts, ends = passage.masked_fill(offsets[:, 0] == offsets[:, 1], -torch.inf)  # bare spaces are no edge
    longest = min(max_length or len(offsets), len(offsets))

    def by_length(of_last_token: torch.Tensor, beyond: float) -> torch.Tensor:
        """[first token, length - 1]"""
        return functional.pad(of_last_token, (0, longest - 1), value=beyond).unfold(0, longest, 1)

    def best(scores: torch.Tensor, count: int) -> list[Span]:
        found, spans = scores.flatten().topk(min(count, scores.numel())), []
        for score, position in zip(found.values.tolist(), found.indices.tolist(), strict=True):
            first, extra = divmod(position, longest)
            if score > -torch.inf:
                (start, _), (last_start, end) = window.offsets[[first, first + extra]].tolist()
                spans.append(Span(score, start, _without_stray_marks(context, start, last_start, end)))
        return spans

    scores = starts[:, None] + by_length(ends, -torch.inf)
    if max_length is None:
        scores[:, USUAL_LENGTH:] -= LONG_SPAN_MARGIN
    spans, apart = best(scores, n_best), list[Span]()
    while len(apart) < places and (found := best(scores, 1)):
        apart += found
        # With its neighbours: what is left of a longer form of the same answer is no other place.
        taken = ((offsets[:, 0] < found[0].end) & (offsets[:, 1] > found[0].start)).float()
        taken = functional.max_pool1d(taken[None], 3, stride=1, padding=1)[0]
        scores = scores.masked_fill(by_length(taken, 0).cumsum(dim=1) > 0, -torch.inf)
    return WindowResult(window.question, spans, apart, logits[:, 0].sum().item())


def _without_stray_marks(context: str, start: int, last_start: int, end: int) -> int:
    """One token can hold several marks, as `%).` does. The sentence's own are cut off, down to the token's first."""
    while end > last_start + 1:
        mark, text = context[end - 1], context[start:end]
        unopened = (mark == ")" and text.count(")") > text.count("(")) or (mark == '"' and text.count('"') % 2)
        if not (mark in ".,;:" or unopened) or text.endswith("..."):
            break
        end -= 1
    return end


def best_spans(results: Sequence[WindowResult], n_best: int) -> list[Span]:
    """Over all of a question's windows, each stretch of text once, best first."""
    unique: dict[tuple[int, int], Span] = {}
    for span in sorted((span for result in results for span in result.spans), key=lambda span: -span.score):
        unique.setdefault((span.start, span.end), span)
    return list(unique.values())[:n_best]


def best_places(results: Sequence[WindowResult], count: int) -> list[Span]:
    """Over all of a question's windows, each span that overlaps no better one, best first."""
    places: list[Span] = []
    for span in sorted((span for result in results for span in result.places), key=lambda span: -span.score):
        if len(places) < count and not any(map(span.overlaps, places)):
            places.append(span)
    return places


def null_odds(results: Sequence[WindowResult]) -> float:
    """By how much no answer outscores the best span. One window that is sure of an answer is enough."""
    best = max((span.score for result in results for span in result.spans), default=-torch.inf)
    return min(result.null_score for result in results) - best
