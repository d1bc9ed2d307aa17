"""Decoding in which all ranks make the same calls, as a sharded model needs."""

import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel, TopPLogitsWarper

from tunebook.core.seeds import derive_seed
from tunebook.hardware import ranks
from tunebook.model.parallel import compute_device
from tunebook.settings.language import SamplingSettings
from tunebook.signals import stop_signal
from tunebook.vlm.forward import ELSEWHERE, spread_inputs, token_rows
from tunebook.vlm.inputs.images import token_inputs
from tunebook.vlm.inputs.samples import STAND_IN, TextSample, position_ids
from tunebook.vlm.parallel.context_parallel import Context, HeadCache, context_of, keep_samples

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

    @property
    def confidence(self) -> float:
        """The geometric mean of its tokens' probabilities."""
        return math.exp(sum(self.log_probabilities) / max(1, len(self.log_probabilities)))


def generate(
    model: PreTrainedModel,
    samples: Sequence[TextSample],
    dtype: torch.dtype,
    *,
    stop_tokens: Collection[int],
    max_new_tokens: int,
    score_filter: ScoreFilter | None = None,
    sampling: SamplingSettings | None = None,
    watch: Watch | None = None,
) -> list[Generated]:
    """Continues each sample's prompt, greedily unless `sampling` has a temperature. Dummy samples get no tokens.

    Every rank must call this, inside `evaluating`. A finished row leaves the batch. A rank with none left keeps one,
    and runs it until the other ranks finish.
    """
    device, filler, context = compute_device(model), min(stop_tokens), context_of(model)
    prompts = [
        replace(each, input_ids=each.input_ids[: each.prompt_length], positions=each.positions[:, : each.prompt_length])
        for each in samples
    ]
    batch = _SpreadBatch(model, context, prompts, dtype) if context else _PaddedBatch(model, prompts, dtype, filler)
    sampler = _Sampler(sampling, samples) if sampling and sampling.temperature else None
    written = torch.full((len(samples), max_new_tokens), filler)
    results = [Generated([], stopped=sample.index == STAND_IN) for sample in samples]
    done = torch.tensor([result.stopped for result in results])
    rows = torch.arange(len(samples))  # those in the batch
    # Text goes on from the largest position so far, on every axis.
    starts, axes = torch.stack([prompt.positions.max() + 1 for prompt in prompts]), len(prompts[0].positions)

    for step in range(max_new_tokens):
        scores = own_scores = batch.next_scores()
        if score_filter:  # It sees every sample in its own row.
            all_scores = scores.new_zeros(len(samples), scores.shape[1]).index_copy(0, rows.to(device), scores)
            scores = score_filter(written[:, :step].to(device), all_scores)[rows.to(device)]
        chosen = sampler.draw(scores, rows) if sampler else scores.argmax(dim=-1)
        chances = own_scores.log_softmax(dim=-1).gather(1, chosen[:, None].to(device))[:, 0]
        written[rows, step] = chosen.cpu().masked_fill(done[rows], filler)
        for row, token, chance in zip(rows.tolist(), written[rows, step].tolist(), chances.tolist(), strict=True):
            if not done[row]:
                results[row].log_probabilities.append(chance)
                if token in stop_tokens:
                    results[row] = replace(results[row], stopped=True)
                else:
                    results[row].tokens.append(token)
                done[row] = token in stop_tokens or bool(watch and watch(samples[row], results[row].tokens))
        unfinished, signals = ranks.sum_over_ranks(torch.tensor([int((~done).sum()), stop_signal()]))
        if signals:
            ranks.stop_if_asked()
        if not unfinished:
            break

        if len(rows) > 1 and done[rows].any():
            kept = torch.tensor([0]) if done.all() else (~done[rows]).nonzero()[:, 0]
            batch.keep(kept)
            rows = rows[kept]
        batch.feed(written[rows, step], (starts[rows] + step).expand(axes, -1))
    return results


class _Sampler:
    """A sample's draws depend on the seed and its index alone, not on its batch, its rank or the device."""

    def __init__(self, settings: SamplingSettings, samples: Sequence[TextSample]) -> None:
        self._temperature, self._nucleus = settings.temperature, TopPLogitsWarper(settings.top_p)
        self._streams = [random.Random(derive_seed(settings.seed, "sampling", each.index)) for each in samples]

    def draw(self, scores: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        scores = (scores - scores.amax(dim=-1, keepdim=True)) / self._temperature
        cumulative = self._nucleus(rows, scores).softmax(dim=-1).cpu().double().cumsum(dim=-1)  # [B, V]
        draws = torch.tensor([[self._streams[row].random()] for row in rows.tolist()], dtype=torch.float64)
        return torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)[:, 0]


class _PaddedBatch:
    """Prompts side by side, padded on the left."""

    def __init__(self, model: PreTrainedModel, prompts: list[TextSample], dtype: torch.dtype, filler: int) -> None:
        self._model, self._device = model, compute_device(model)
        input_ids = pad_sequence([each.input_ids for each in prompts], True, filler, padding_side="left")
        self._inputs, self._length = token_inputs(model, prompts, input_ids, dtype), input_ids.shape[1]
        positions = pad_sequence([each.positions.T for each in prompts], True, padding_side="left")
        self._positions = positions.permute(2, 0, 1)  # [axes, B, T]
        self._padding = torch.tensor([self._length - len(each.input_ids) for each in prompts])
        self._cache = DynamicCache(config=model.config.get_text_config())

    def next_scores(self) -> torch.Tensor:
        inputs = self._inputs | {"position_ids": position_ids(self._positions.contiguous().to(self._device))}
        if self._padding.any():  # Without a mask, attention takes its fastest kernel and builds no T x T matrix.
            inputs["attention_mask"] = (torch.arange(self._length) >= self._padding[:, None]).long().to(self._device)
        return self._model(**inputs, cache=self._cache, use_cache=True, logits_to_keep=1).logits[:, -1].float()

    def keep(self, rows: torch.Tensor) -> None:
        self._cache.batch_select_indices(rows.to(self._device))
        self._padding = self._padding[rows]

    def feed(self, tokens: torch.Tensor, positions: torch.Tensor) -> None:
        """[B] and [axes, B]"""
        self._inputs, self._positions = {"input_ids": tokens[:, None].to(self._device)}, positions[..., None]
        self._length += 1


class _SpreadBatch:
    """Under context parallelism: prompts end to end, and then their new tokens. A rank caches only its own heads."""

    def __init__(self, model: PreTrainedModel, context: Context, prompts: list[TextSample], dtype: torch.dtype) -> None:
        self._model, self._context, self._samples, self._dtype = model, context, prompts, dtype
        self._cache: HeadCache = {}

    def next_scores(self) -> torch.Tensor:
        model, samples, device = self._model, self._samples, compute_device(self._model)
        rows = token_rows(model, samples)[torch.tensor([len(each.input_ids) for each in samples]).cumsum(0) - 1]
        own = (rows != ELSEWHERE).nonzero()[:, 0]
        inputs = spread_inputs(model, self._context, samples, self._dtype, self._cache)
        logits = model(**inputs, logits_to_keep=rows[own].to(device)).logits[0].float()
        keep_samples(self._cache, range(len(samples)))  # not the padding
        return self._context.join(logits, own.to(device), len(samples))

    def keep(self, rows: torch.Tensor) -> None:
        keep_samples(self._cache, rows.tolist())

    def feed(self, tokens: torch.Tensor, positions: torch.Tensor) -> None:
        like = replace(self._samples[0], media={})
        self._samples = [
            replace(like, input_ids=token, positions=position)
            for token, position in zip(tokens.split(1), positions.split(1, dim=1), strict=True)
        ]
