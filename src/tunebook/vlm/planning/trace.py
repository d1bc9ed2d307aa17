"""A step's memory and cost on one rank, from the code that trains, run on fake tensors in a fake process group.

Routing depends on the weights, so it is taken to be even.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import PreTrainedModel

from tunebook.hardware.memory import tracing_an_accelerator
from tunebook.model.experts import find_experts
from tunebook.model.flops import count_needed_flops
from tunebook.model.parallel import reshard
from tunebook.model.runtime import runtime_of
from tunebook.settings.mesh import Mesh
from tunebook.training.evaluation_pass import evaluating
from tunebook.vlm.building.meta_model import patch_model
from tunebook.vlm.building.parts import Parts
from tunebook.vlm.building.self_check import CPU, FastPaths
from tunebook.vlm.generation.cached_passes import run_prompts, takes_slots
from tunebook.vlm.generation.decoding import generate
from tunebook.vlm.generation.engine import PROMPT_ROOM
from tunebook.vlm.generation.slots import SlotCache
from tunebook.vlm.inputs.images import enable_images, encode_images
from tunebook.vlm.inputs.samples import TextSample, both_answers
from tunebook.vlm.kernels.last_layer import recompute_all_but_last
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.objectives.loss import next_token_loss
from tunebook.vlm.parallel.sharding import shard, spread_rows
from tunebook.vlm.passes import with_features
from tunebook.vlm.planning.short_stacks import count_left_out_layers, shorten_stacks
from tunebook.vlm.planning.tally import Tally
from tunebook.vlm.planning.workload import text_sample

MOST_TRACED_MICRO_BATCHES = 4
NEARLY_ALL = 0.95


@dataclass
class Tracer:
    """Takes a model on the meta device after `choose_storage`, which is of no other use afterwards."""

    model: PreTrainedModel
    units: Sequence[nn.Module]
    parts: Parts
    dtype: torch.dtype
    paths: FastPaths
    on_cpu: bool

    def __post_init__(self) -> None:
        shorten_stacks(self.model)
        kept = set(self.model.modules())
        self.units = [unit for unit in self.units if unit in kept]

    def training_peak(
        self, mesh: Mesh, samples: list[TextSample], *, recompute: bool, with_gradients: bool
    ) -> Counter[str]:
        """Of a forward and backward pass. Unless `with_gradients`, each is dropped as if added to an earlier one."""
        peaks = []
        for rank in self._busiest_in_context(mesh, both_answers(samples)):
            with self._tracing(mesh, recompute, rank) as (model, tally):
                for weight in model.parameters():
                    if weight.requires_grad and not with_gradients:
                        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
                fakes = _with_fake_media(samples)
                tally.memory.start_from_here()
                _train(model, fakes, self.dtype)
                peaks.append(tally.memory.peak)
        return max(peaks, key=Counter.total)

    def _busiest_in_context(self, mesh: Mesh, samples: list[TextSample]) -> list[int]:
        """Of the ranks that share the row: the one with the most images, and the one with the most to score."""
        input_ids = torch.cat([sample.input_ids for sample in samples])
        is_image = input_ids == getattr(self.model.config, "image_token_id", -1)
        images, scored = (
            torch.stack([part.sum() for part in flags.chunk(mesh.cp_size)])
            for flags in (is_image, torch.cat([sample.supervised for sample in samples]))
        )
        first = int(images.argmax())
        return [first] if scored[first] >= NEARLY_ALL * scored.max() else [first, int(scored.argmax())]

    def evaluation_peak(self, mesh: Mesh, samples: list[TextSample], new_tokens: int, rows: int) -> int:
        """Of the loss and the generation, with a cache for so many rows.

        A padded batch's cache goes on growing as it does from the second token to the third.
        """
        with self._tracing(mesh, False, self._busiest_in_context(mesh, samples)[0]) as (model, tally):
            samples, memory, marks = _with_fake_media(samples), tally.memory, []

            def mark() -> None:
                marks.append((memory.now.total(), memory.peak.total()))
                memory.peak = Counter()

            memory.start_from_here()
            with evaluating(model, self.dtype):
                samples = with_features(Loaded(model, self.dtype, None, set()), samples)
                if takes_slots(model):
                    longest = max(sample.prompt_length for sample in samples)
                    cache = SlotCache(rows, math.ceil(PROMPT_ROOM * longest) + new_tokens)
                    run_prompts(model, samples, self.dtype, cache, {n: n for n in range(len(samples))}, scored=True)
                    return memory.peak.total()
                next_token_loss(model, samples, self.dtype)
                _generate(model, samples, self.dtype, 3, mark)
        (_, until_first), (second, _), (third, in_third) = marks
        return max(until_first, in_third + (third - second) * new_tokens)

    def costs(
        self, mesh: Mesh, micro_batches: Sequence[list[TextSample]], *, recompute: bool, rows: int
    ) -> tuple[Counter[str], Counter[str]]:
        """A step's totals, with `needed_flops` and `frozen_vision_flops`, and a generated token's in so many rows."""
        # Any depth moves the same bytes. At 1, a layer that counts for many gathers exactly one layer like itself.
        with self._tracing(replace(mesh, prefetch=1), recompute) as (model, tally):
            count_needed_flops(model, lambda flops: tally.totals.update(needed_flops=flops))
            step, after_each = Counter[str](), []
            for samples, times in _representatives(micro_batches):
                tally.totals.clear()
                _train(model, _with_fake_media(samples), self.dtype)
                step.update({name: round(total * times) for name, total in tally.totals.items()})
                tally.totals.clear()
                if mesh.cp_size == 1 and not _vision_trains(model, _with_fake_media(samples), self.dtype):
                    step["frozen_vision_flops"] += round(tally.totals["flops"] * times)
            with evaluating(model, self.dtype):
                _generate(model, [text_sample(2)] * rows, self.dtype, 2, lambda: after_each.append(tally.totals.copy()))
        return step, after_each[1] - after_each[0]

    @contextmanager
    def _tracing(self, mesh: Mesh, recompute: bool, context_rank: int = 0) -> Iterator[tuple[PreTrainedModel, Tally]]:
        (model, units), tally = deepcopy((self.model, self.units)), Tally()
        with _fake_ranks(mesh.world_size, self.on_cpu), tally, tally.memory.following_resizes():
            _make_fake(model)
            count_left_out_layers(model, tally)
            patch_model(self.parts, model, self.paths)
            if recompute:
                recompute_all_but_last(model)
            shard(model, units, CPU, self.dtype, replace(mesh, prefetch=min(mesh.prefetch, 1)))
            spread_rows(model, CPU, mesh, self.parts.split_pictures)
            if mesh.cp_size > 1:
                runtime_of(model).context = replace(runtime_of(model).context, rank=context_rank)
            enable_images(model, self.parts.tower)
            for experts in find_experts(model):
                experts.module.register_forward_pre_hook(_route_evenly)
            yield model, tally


def _train(model: PreTrainedModel, samples: list[TextSample], dtype: torch.dtype) -> None:
    loss = next_token_loss(model.train(), both_answers(samples), dtype)
    if loss.requires_grad:  # not if only an unused vision encoder trains
        loss.backward()


def _vision_trains(model: PreTrainedModel, samples: list[TextSample], dtype: torch.dtype) -> bool:
    """Runs the vision encoder to find out."""
    trains = any(features.requires_grad for features in encode_images(model, samples, dtype))
    reshard(model)
    return trains


def _generate(
    model: PreTrainedModel, samples: list[TextSample], dtype: torch.dtype, tokens: int, after_each: Callable[[], None]
) -> None:
    def noting(_written: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        after_each()
        return scores

    # A fake token reads as 0, so no row stops.
    generate(model, samples, dtype, stop_tokens=[1], max_new_tokens=tokens, score_filter=noting)


def _representatives(micro_batches: Sequence[list[TextSample]]) -> Iterator[tuple[list[TextSample], float]]:
    """Each with the number of micro-batches that it stands for."""
    ordered = sorted(micro_batches, key=lambda samples: sum(sample.tokens for sample in samples))
    count = min(len(ordered), MOST_TRACED_MICRO_BATCHES)
    chosen = [ordered[(2 * number + 1) * len(ordered) // (2 * count)] for number in range(count)]
    for _, (samples, *alike) in groupby(chosen, key=lambda samples: [id(sample) for sample in samples]):
        yield samples, (1 + len(alike)) * len(ordered) / count


@contextmanager
def _fake_ranks(count: int, on_cpu: bool) -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    if not on_cpu:
        tracing_an_accelerator.set()
    try:
        yield
    finally:
        tracing_an_accelerator.clear()
        dist.destroy_process_group()


def _make_fake(model: nn.Module) -> None:
    fakes = {w: nn.Parameter(torch.empty(w.shape, dtype=w.dtype), w.requires_grad) for w in model.parameters()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, fakes[weight])


def _with_fake_media(samples: list[TextSample]) -> list[TextSample]:
    def fake(value: torch.Tensor) -> torch.Tensor:
        return torch.empty(value.shape, dtype=value.dtype) if value.is_floating_point() else value

    return [replace(sample, media={name: fake(value) for name, value in sample.media.items()}) for sample in samples]


def _route_evenly(experts: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    hidden, choices, shares = inputs
    return hidden, torch.arange(choices.numel()).view(choices.shape) % experts.num_experts, shares
