"""Continuous batching: each row has a slot of one cache, and a finished row's slot goes to the next."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from tunebook.hardware import ranks
from tunebook.hardware.blocked_weights import BlockedWeights
from tunebook.hardware.memory import free_bytes, runs_on_cpu, to_device
from tunebook.hardware.products import prefers_onednn
from tunebook.model.parallel import compute_device
from tunebook.signals import stop_signal
from tunebook.vlm.generation.cached_passes import run_idle, run_prompts, run_tokens
from tunebook.vlm.generation.choice import Choices, Spot, next_spots
from tunebook.vlm.generation.drafts import Drafter
from tunebook.vlm.generation.rows import Decoding, Row, rows_for
from tunebook.vlm.generation.slots import SlotCache, Span
from tunebook.vlm.inputs.samples import STAND_IN, TextSample

CACHE_SHARE = 0.5  # of the free memory. The rest is for activations.
MOST_ROWS, MOST_ROWS_ON_CPU = 256, 32  # More would be no faster.
PROMPT_ROOM = 1.25  # for later prompts that are longer than the first
PASSES_PER_WAIT = 4  # on an accelerator. A row that ends runs on until the last of them.
# A guess takes a row's place in the pass, which costs little while there are few.
FEW_ROWS, LEAST_CHANCE_IN_FEW, LEAST_CHANCE = 4, 0.4, 0.6
LEAST_GAIN = 0.25  # Drafts make an accelerator wait for each pass, so they must promise so many more tokens.
PASSES_BEFORE_BLOCKING = 64  # To copy the weights takes about as long as it then saves in so many.


@dataclass(eq=False)
class _Prompt:
    sample: TextSample
    waiting: list[Row]  # its draws that have no slot yet
    hint: Sequence[int] = ()
    logits: torch.Tensor = field(init=False)  # [V], for the first token

    def __post_init__(self) -> None:
        positions = self.sample.positions[:, : self.sample.prompt_length]
        # Text goes on from the largest position so far, on every axis.
        (self.axes, self.length), self.next_position = positions.shape, int(positions.max()) + 1


class _Seat:
    def __init__(self, row: Row, prompt: _Prompt) -> None:
        self.row, self.prompt, self.drafter = row, prompt, Drafter(prompt.hint)


class Engine:
    """Every rank must make the same calls, inside `evaluating`, and use up what they return."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, decoding: Decoding, most_rows: int | None) -> None:
        self._model, self._dtype, self._decoding, self._device = model, dtype, decoding, compute_device(model)
        self._cache = SlotCache()
        run_idle(model, self._cache)  # It shows what a token takes, and gathers the weights that will stay gathered.
        room = CACHE_SHARE * free_bytes(self._device) / sum(self._cache.bytes_per_token.values())
        self._most_tokens = ranks.least(int(room))
        on_cpu = runs_on_cpu(torch.empty(0, device=self._device))
        self._longest_prompt, self._most_outputs = 0, most_rows or MOST_ROWS
        self._most_rows = most_rows or (MOST_ROWS_ON_CPU if on_cpu else MOST_ROWS)
        self._passes = 1 if on_cpu or decoding.score_filter or decoding.grammar else PASSES_PER_WAIT
        self._seats: dict[int, _Seat] = {}  # by slot
        self._finished: list[Row] = []
        # Sharded weights come and go.
        self._may_block = on_cpu and prefers_onednn() and not isinstance(model, FSDPModule)
        self._decoded = 0
        self._blocked: BlockedWeights | None = None

    def expect(self, prompt_tokens: int, outputs: int) -> int:
        """Sizes the cache for prompts of about so many tokens. Returns how many rows it could hold."""
        self._longest_prompt, self._most_outputs = prompt_tokens, outputs
        return self._rows_that_fit()

    def add(self, samples: Sequence[TextSample], *, scored: bool = False) -> Iterator[list[Row]]:
        """Decodes until all ranks have room for their samples, and runs those prompts. Yields rows as they finish.

        Copies of a sample share its prompt. If `scored`, each row's sample gets its `loss` from the same pass.
        """
        prompts = self._prompts(samples)
        longest = max((prompt.length for prompt in prompts), default=0)
        needed = len(samples) if self._decoding.score_filter else len(prompts)

        def suits_cache() -> bool:
            return not prompts or (self._slot_length(longest) <= self._cache.length and needed <= self._cache.slots)

        yield from self._run(lambda: not self._seats or (suits_cache() and len(prompts) <= len(self._free_slots())))
        if not suits_cache():
            self._longest_prompt = max(self._longest_prompt, longest)
            rows = max(needed, min(self._rows_that_fit(), self._most_outputs))
            self._allocate(rows, self._slot_length(PROMPT_ROOM * self._longest_prompt))
        passed = [prompt.sample for prompt in prompts] + [sample for sample in samples if sample.index == STAND_IN]
        slots = dict(enumerate(self._free_slots()[: len(prompts)]))
        for prompt, slot, logits in zip(prompts, slots.values(), self._read(passed, slots, scored), strict=True):
            prompt.logits, prompt.sample = logits, replace(prompt.sample, media={})
            for row in prompt.waiting:
                row.sample = prompt.sample
            self._seats[slot] = _Seat(prompt.waiting.pop(0), prompt)
        self._settle()

    def finish(self) -> Iterator[list[Row]]:
        return self._run(lambda: not self._seats)

    def _rows_that_fit(self) -> int:
        return max(1, min(self._most_rows, self._most_tokens // self._slot_length(PROMPT_ROOM * self._longest_prompt)))

    def _slot_length(self, prompt_tokens: float) -> int:
        return math.ceil(prompt_tokens) + self._decoding.max_new_tokens + self._passes

    def _allocate(self, slots: int, length: int) -> None:
        self._cache = SlotCache(slots, length)

    def _free_slots(self) -> list[int]:
        return [slot for slot in range(self._cache.slots) if slot not in self._seats]

    def _prompts(self, samples: Sequence[TextSample]) -> list[_Prompt]:
        copies: dict[object, list[Row]] = {}
        for row in rows_for(samples, self._decoding):
            copies.setdefault((id(row.sample.input_ids), *map(id, row.sample.media.values())), []).append(row)
        hint, vocabulary = self._decoding.hint, self._model.get_input_embeddings().weight.shape[0]
        prompts = [_Prompt(rows[0].sample, rows) for rows in copies.values()]
        for prompt in prompts:
            prompt.hint = [token for token in hint(prompt.sample) if token < vocabulary] if hint else ()
        return prompts

    def _read(self, samples: list[TextSample], slots: dict[int, int], scored: bool) -> torch.Tensor:
        return run_prompts(self._model, samples, self._dtype, self._cache, slots, scored=scored)

    def _run(self, is_ready: Callable[[], bool]) -> Iterator[list[Row]]:
        while True:
            drafts = self._drafts()
            own = [not is_ready(), len(self._finished), any(drafts.values()), stop_signal()]
            unready, finished, drafting, signals = ranks.sum_over_ranks(torch.tensor([*map(int, own)])).tolist()
            if signals:
                ranks.stop_if_asked()
            if finished:
                rows, self._finished = self._finished, []
                yield rows
            if not unready:
                return
            with self._fastest_weights():
                self._decode(drafts, 1 if drafting else self._passes)
            self._settle()

    def _fastest_weights(self) -> AbstractContextManager[None]:
        self._decoded += self._may_block
        if self._decoded == PASSES_BEFORE_BLOCKING:
            room = CACHE_SHARE * (free_bytes(self._device) - self._cache.nbytes)
            self._blocked = BlockedWeights(self._model.parameters(), room)
        return self._blocked.used() if self._blocked else nullcontext()

    def _drafts(self) -> dict[int, list[int]]:
        if not self._decoding.drafts or self._decoding.score_filter or self._decoding.grammar:
            return {}
        least_chance = LEAST_CHANCE_IN_FEW if len(self._seats) <= FEW_ROWS else LEAST_CHANCE
        drafts, gain = {}, 0.0
        for slot, seat in self._seats.items():
            guessed, expected = seat.drafter.guess(seat.row.tokens, least_chance)
            drafts[slot], gain = guessed[: self._decoding.max_new_tokens - len(seat.row.tokens) - 1], gain + expected
        return drafts if self._passes == 1 or gain >= LEAST_GAIN * len(drafts) else {}

    def _decode(self, drafts: dict[int, list[int]], passes: int) -> None:
        """Each row's last token runs, followed by its draft. What a wrong guess leaves in the cache is overwritten."""
        if not self._seats:
            for _ in range(passes):
                run_idle(self._model, self._cache)
            return
        spans, spots, given, places = [], [], [], []
        for slot, seat in sorted(self._seats.items()):
            row, prompt, guessed = seat.row, seat.prompt, drafts.get(slot, [])
            last = len(row.tokens) - 1
            spans.append(Span(slot, prompt.length + last, 1 + len(guessed)))
            spots += [Spot(row, len(row.tokens), guessed[:count]) for count in range(1 + len(guessed))]
            given += [row.tokens[last], *guessed]
            places += [prompt.next_position + last + count for count in range(1 + len(guessed))]
        tokens, positions = to_device(torch.tensor(given), self._device), torch.tensor(places).expand(prompt.axes, -1)
        choices = Choices(spots, self._decoding)
        for step in range(passes):
            moved = [span._replace(start=span.start + step) for span in spans]
            tokens = choices.choose(run_tokens(self._model, self._cache, moved, tokens, positions + step))
        choices.hand_over()

    def _settle(self) -> None:
        """Gives the slots of finished rows away, and new rows their first token."""
        while True:
            for slot, seat in [*self._seats.items()]:
                if seat.row.done:
                    self._replace(slot, seat)
            free = self._free_slots()
            for slot, seat in [*self._seats.items()]:
                while free and seat.prompt.waiting:
                    self._cache.copy(slot, free[0], seat.prompt.length)
                    self._seats[free.pop(0)] = _Seat(seat.prompt.waiting.pop(0), seat.prompt)
            if not (new := [seat for seat in self._seats.values() if not seat.row.log_probabilities]):
                return
            choices = Choices(next_spots([seat.row for seat in new]), self._decoding)
            choices.choose(torch.stack([seat.prompt.logits for seat in new]))
            choices.hand_over()

    def _replace(self, slot: int, seat: _Seat) -> None:
        """The slot still holds the prompt, so a second try or another draw starts there."""
        if second_try := seat.row.second_try():
            seat.prompt.waiting.insert(0, second_try)
        else:
            self._finished.append(seat.row)
        if seat.prompt.waiting:
            self._seats[slot] = _Seat(seat.prompt.waiting.pop(0), seat.prompt)
        else:
            del self._seats[slot]
