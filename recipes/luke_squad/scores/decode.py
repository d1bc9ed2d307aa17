"""From a window's scores to spans of its passage, and from all of a question's windows to its answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from ..data import Window


@dataclass(frozen=True)
class Span:
    score: float  # the start's logit plus the end's
    start: int  # characters in the context
    end: int


@dataclass(frozen=True)
class WindowResult:
    question: int
    spans: list[Span]
    null_score: float  # of pointing at the first token


def decode_window(window: Window, context: str, logits: torch.Tensor, max_length: int, n_best: int) -> WindowResult:
    """`logits` is [2, T]. The spans are the best of all in the passage with at most `max_length` tokens."""
    offsets = torch.from_numpy(window.offsets)
    passage = logits[:, window.passage_at : window.passage_at + len(offsets)]
    starts, ends = passage.masked_fill(offsets[:, 0] == offsets[:, 1], -torch.inf)  # bare spaces are no edge
    # [first token, length - 1]
    scores = starts[:, None] + functional.pad(ends, (0, max_length - 1), value=-torch.inf).unfold(0, max_length, 1)
    best = scores.flatten().topk(min(n_best, scores.numel()))
    spans = []
    for score, position in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        first, extra = divmod(position, max_length)
        if score > -torch.inf:
            (start, _), (last_start, end) = window.offsets[[first, first + extra]].tolist()
            spans.append(Span(score, start, _without_stray_marks(context, start, last_start, end)))
    return WindowResult(window.question, spans, logits[:, 0].sum().item())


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
