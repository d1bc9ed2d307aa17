"""Reads pages by generation. One that loops is stopped early, and read again with a ban on repetition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import NoRepeatNGramLogitsProcessor, PreTrainedModel

from tunebook.core.errors import first_few, log
from tunebook.documents import LONGEST_LOOP_UNIT, LOOP_REPEATS, loops
from tunebook.hardware import ranks
from tunebook.settings.language import SamplingSettings
from tunebook.settings.pages import PageConfig
from tunebook.vlm.generation.decoding import Generated, generate
from tunebook.vlm.inputs.samples import STAND_IN, TextSample

# Pages have true repeats too, such as empty cells, so a loop must go on for long: this, or a quarter of the cap.
STUCK_TOKENS, TOKENS_BETWEEN_CHECKS = 512, 16


@dataclass(frozen=True)
class Reading(Generated):
    first_try: Generated | None = None  # if that looped


@dataclass(frozen=True)
class PageReader:
    """Is called as `generate` is."""

    decode: Callable[[list[int]], str]
    config: PageConfig
    sampling: SamplingSettings | None = None

    def __call__(
        self, model: PreTrainedModel, samples: Sequence[TextSample], dtype: torch.dtype, **options: Any
    ) -> list[Reading]:
        def read(chosen: Sequence[TextSample], ngram_size: int, *, watched: bool = False) -> list[Generated]:
            ban = NoRepeatNGramLogitsProcessor(ngram_size) if ngram_size else None
            options.update(score_filter=ban, sampling=self.sampling, watch=self.is_stuck if watched else None)
            return generate(model, chosen, dtype, **options)

        may_retry = self.config.retry_loops and not self.config.no_repeat_ngram_size
        first = read(samples, self.config.no_repeat_ngram_size, watched=may_retry)
        looped = [may_retry and not each.stopped and loops(self.decode(each.tokens)) for each in first]
        if not any(ranks.gather(any(looped))):
            return [Reading(**vars(output)) for output in first]
        # The batch stays whole, so that all ranks take the same branches. A dummy sample leaves it after one token.
        again = [
            each if wanted else replace(each, index=STAND_IN) for each, wanted in zip(samples, looped, strict=True)
        ]
        return [
            Reading(**vars(second), first_try=output) if wanted else Reading(**vars(output))
            for output, second, wanted in zip(first, read(again, self.config.retry_ngram_size), looped, strict=True)
        ]

    def is_stuck(self, _sample: TextSample, tokens: list[int]) -> bool:
        if len(tokens) % TOKENS_BETWEEN_CHECKS:
            return False
        for unit in range(1, min(LONGEST_LOOP_UNIT, len(tokens) // LOOP_REPEATS) + 1):
            length = max(min(STUCK_TOKENS, self.config.max_new_tokens // 4), LOOP_REPEATS * unit)
            if (
                tokens[-1] == tokens[-1 - unit]
                and len(tail := tokens[-length:]) == length
                and tail[unit:] == tail[:-unit]
            ):
                return loops(self.decode(tokens))
        return False

    def describe(self, output: Generated, reference: str | None = None) -> dict[str, Any]:
        """`loops` is of either try, so that a second one does not hide how often the model loops."""
        first_try = output.first_try if isinstance(output, Reading) else None
        texts = [self.decode(each.tokens) for each in (output, first_try) if each]
        return {
            "prediction": texts[0],
            "reference": reference,
            "loops": any(loops(text, reference or "") for text in texts),
            "retried": first_try is not None,
            "reached_cap": not output.stopped,
            "confidence": output.confidence,
        }


def warn_of_faults(retried: list[str], capped: list[str], config: PageConfig) -> None:
    """Takes the pages' ids."""
    if retried:
        log.warning("%d page(s) looped, and were read again with a ban: %s", len(retried), first_few(retried, 3))
    if capped:
        limit = config.max_new_tokens
        log.warning("%d output(s) were cut at --max-new-tokens %d: %s", len(capped), limit, first_few(capped, 3))
