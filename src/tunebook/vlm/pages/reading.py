"""Reads pages by generation. One that loops is stopped early, and read again with a ban on repetition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tunebook.core.errors import first_few, log
from tunebook.data.formats.pdf_tiff import text_layer
from tunebook.documents import LONGEST_LOOP_UNIT, LOOP_REPEATS, loops
from tunebook.extraction.confidence import describe_fields
from tunebook.settings.language import SamplingSettings
from tunebook.settings.pages import PageConfig
from tunebook.vlm.generation.ban import Ban
from tunebook.vlm.generation.decoding import generate
from tunebook.vlm.generation.grammar import grammar_for
from tunebook.vlm.generation.rows import Generated, SecondTry
from tunebook.vlm.inputs.samples import TextSample
from tunebook.vlm.pages.dataset import PageDataset
from tunebook.vlm.remote.served import Replies

# Pages have true repeats too, such as empty cells, so a loop must go on for long: this, or a quarter of the cap.
STUCK_TOKENS, TOKENS_BETWEEN_CHECKS = 512, 16
LOOK_BACK = 90  # tokens
CELL_MARKS = ("<td>", "</td>", "<fcel>", "<ecel>", "<lcel>", "<ucel>", "<xcel>")  # of HTML and of DocTags


@dataclass(frozen=True)
class PageReader:
    decode: Callable[[list[int]], str]
    config: PageConfig

    def generator(self, dataset: PageDataset, sampling: SamplingSettings | None) -> partial[list[Generated]]:
        """`generate`, with the options for these pages."""
        cells = frozenset(tokens[0] for mark in CELL_MARKS if len(tokens := dataset.encode(mark)) == 1)
        options: dict[str, Any] = {"sampling": sampling, "hint": partial(_text_layer, dataset)}
        options["grammar"] = grammar_for(dataset, self.config)
        if size := self.config.no_repeat_ngram_size:
            options["ban"] = Ban(size, max(LOOK_BACK, 2 * size), cells)
        elif self.config.retry_loops:
            options |= {"watch": self.is_stuck, "retry": partial(self._ban_for_retry, cells)}
        return partial(generate, stop_tokens=dataset.stop_tokens, max_new_tokens=self.config.max_new_tokens, **options)

    def is_stuck(self, _sample: TextSample, tokens: list[int]) -> bool:
        return not len(tokens) % TOKENS_BETWEEN_CHECKS and bool(self._loop_unit(tokens)) and loops(self.decode(tokens))

    def _loop_unit(self, tokens: list[int]) -> list[int]:
        """The tokens that their end has long repeated, if any."""
        for unit in range(1, min(LONGEST_LOOP_UNIT, len(tokens) // LOOP_REPEATS) + 1):
            length = max(min(STUCK_TOKENS, self.config.max_new_tokens // 4), LOOP_REPEATS * unit)
            if (
                tokens[-1] == tokens[-1 - unit]
                and len(tail := tokens[-length:]) == length
                and tail[unit:] == tail[:-unit]
            ):
                return tokens[-unit:]
        return []

    def _ban_for_retry(self, cells: frozenset[int], tokens: list[int]) -> Ban | None:
        """It looks back far enough to see this loop, and spares table cells unless the loop is made of them."""
        if not loops(self.decode(tokens)):
            return None
        unit, size = self._loop_unit(tokens), self.config.retry_ngram_size
        window = max(LOOK_BACK, size + (len(unit) or LONGEST_LOOP_UNIT))
        return Ban(size, window, frozenset() if unit and cells.issuperset(unit) else cells)

    def describe(self, dataset: PageDataset, output: Generated, reference: str | None = None) -> dict[str, Any]:
        tries = [output.first_try, output] if isinstance(output, SecondTry) else [output]
        row = _describe([self.decode(each.tokens) for each in tries], output.stopped, reference)
        scored = output.tokens, output.log_probabilities, dataset.encoder.decode
        fields = describe_fields(row["prediction"], output.stopped, self.config, *scored)
        return row | {"confidence": output.confidence} | fields


def describe_replies(
    dataset: PageDataset, config: PageConfig, replies: Replies, reference: str | None = None
) -> dict[str, Any]:
    row = _describe([dataset.answer_in(reply.text) for reply in replies], replies[-1].stopped, reference)
    return row | replies[-1].describe(row["prediction"], config)


def _describe(tries: Sequence[str], stopped: bool, reference: str | None) -> dict[str, Any]:
    """`loops` is of either try, so that a second one does not hide how often the model loops."""
    return {
        "prediction": tries[-1],
        "reference": reference,
        "loops": any(loops(text, reference or "") for text in tries),
        "retried": len(tries) > 1,
        "reached_cap": not stopped,
    }


def _text_layer(dataset: PageDataset, sample: TextSample) -> list[int]:
    page = dataset.records[sample.index]
    return [] if page.cut else [token for image in page.images for token in dataset.encode(text_layer(image))]


def warn_of_faults(retried: list[str], capped: list[str], config: PageConfig) -> None:
    """Takes the pages' ids."""
    if retried:
        log.warning("%d page(s) looped, and were read again: %s", len(retried), first_few(retried, 3))
    if capped:
        limit = config.max_new_tokens
        log.warning("%d output(s) were cut at --max-new-tokens %d: %s", len(capped), limit, first_few(capped, 3))
