"""The answers of one conversation, each of which starts from what the cache has of the turns before it."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from transformers import PreTrainedModel

from tunebook.hardware.memory import to_device
from tunebook.training.evaluation_pass import evaluating
from tunebook.vlm.generation.cached_passes import run_tokens, takes_slots
from tunebook.vlm.generation.engine import Engine
from tunebook.vlm.generation.padded import generate_padded
from tunebook.vlm.generation.rows import Decoding, Generated
from tunebook.vlm.generation.slots import Span
from tunebook.vlm.inputs.samples import TextSample
from tunebook.vlm.loaded import Loaded

MOST_APPENDED = 1024  # They need a mask, so a longer turn is cheaper as a new prompt.
ROOM = 4  # The slot holds so many times the first turn.


class Dialogue:
    """`options` are those of `generate`."""

    def __init__(self, loaded: Loaded, **options: Any) -> None:
        self._loaded, self._decoding = loaded, Decoding(**options, watch=self._watch)
        self._engine: _RememberingEngine | None = None

    def answer(self, sample: TextSample, show: Callable[[list[int]], None]) -> Generated:
        """`show` gets the tokens so far after each new one. Every rank must call this."""
        model, dtype, self._show = self._loaded.model, self._loaded.dtype, show
        with evaluating(model, dtype):
            if not takes_slots(model):
                return generate_padded(model, [sample], dtype, self._decoding)[-1].output()
            # An answer that is interrupted leaves no engine behind.
            engine, self._engine = self._engine or _RememberingEngine(model, dtype, self._decoding), None
            output, self._engine = engine.answer(sample), engine
            return output

    def _watch(self, _sample: TextSample, tokens: list[int]) -> bool:
        self._show(tokens)
        return False


class _RememberingEngine(Engine):
    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, decoding: Decoding) -> None:
        super().__init__(model, dtype, decoding, most_rows=1)
        self._cached: TextSample | None = None

    def answer(self, sample: TextSample) -> Generated:
        [row] = chain(*self.add([sample]), *self.finish())
        fed = torch.tensor(row.tokens[: len(row.log_probabilities) - 1], dtype=torch.long)
        self._cached = replace(sample, input_ids=torch.cat([sample.input_ids[: sample.prompt_length], fed]))
        return row.output()

    def _allocate(self, slots: int, length: int) -> None:
        super()._allocate(slots, max(length, min(ROOM * length, self._most_tokens)))
        self._cached = None

    def _read(self, samples: list[TextSample], slots: dict[int, int], scored: bool) -> torch.Tensor:
        [sample] = samples
        new = slice(known := self._known_tokens(sample), sample.prompt_length)
        tokens = sample.input_ids[new]
        if not known or len(tokens) > MOST_APPENDED or (sample.media and self._model.config.image_token_id in tokens):
            return super()._read(samples, slots, scored)
        spans, on_device = [Span(0, known, len(tokens))], to_device(tokens, self._device)
        return run_tokens(self._model, self._cache, spans, on_device, sample.positions[:, new], slice(-1, None))

    def _known_tokens(self, sample: TextSample) -> int:
        """Other images have the same tokens, so the pixels must be the same too."""
        cached, media = self._cached, sample.media
        if not cached or cached.media.keys() != media.keys() or not all(media[k].equal(cached.media[k]) for k in media):
            return 0
        most = min(len(cached.input_ids), sample.prompt_length - 1)  # The last token runs in any case, for its logits.
        return int((cached.input_ids[:most] == sample.input_ids[:most]).cumprod(dim=0).sum())
