"""One optimizer step: accumulation, loss normalisation, mixed precision, clipping and the non-finite guard."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tunebook.core.ascend import pop_hidden_overflow
from tunebook.core.errors import InputError, RunError, first_few, log, on_every_rank
from tunebook.core.seeds import derive_seed
from tunebook.core.shards import local_part, whole
from tunebook.data.samples import Batch, MicroBatch, S
from tunebook.hardware import ranks
from tunebook.hardware.stalls import mark_progress
from tunebook.model.lora import LORA_GROUP
from tunebook.model.parallel import compute_device, mixed_precision, reshard
from tunebook.model.parameters import Groups, group_of, matches, trainable_parameters
from tunebook.model.wrappers import unwrap
from tunebook.settings.common import OptimizerSettings
from tunebook.training.gradient_check import expect_gradients, report_zero_gradient
from tunebook.training.schedule import learning_rate

FP16_FIRST_SCALE = 2.0**16
FP16_STEPS_BEFORE_GROWTH = 2000
MOST_SKIPS_IN_A_ROW = 25


def build_optimizer(
    model: nn.Module,
    config: OptimizerSettings,
    dtype: torch.dtype,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    rate_factor: Callable[[str], float] = lambda name: 1.0,
    groups: Groups | None = None,
) -> torch.optim.AdamW:
    """AdamW over the trainable weights, with no decay on norms, biases and other vectors.

    `rate_factor` scales a parameter's learning rate, given its name. --part-lr overrides it, and may name `groups`.
    """
    trainable, members = trainable_parameters(model), defaultdict(list)
    factors = {name: rate_factor(name) for name in trainable} | _part_factors(trainable, config, groups or {})
    for name, weight in trainable.items():
        members[config.weight_decay if weight.ndim > 1 else 0.0, factors[name]].append(weight)
    if not members:
        raise InputError("every parameter is frozen, so there is nothing to train")
    entries = [
        {"params": weights, "weight_decay": decay, "rate_factor": factor}
        for (decay, factor), weights in members.items()
    ]
    # Ascend's fused AdamW ignores a loss scale, so the two never meet.
    scaled_on_npu = dtype == torch.float16 and compute_device(model).type == "npu"
    return torch.optim.AdamW(entries, lr=config.lr, betas=betas, eps=eps, fused=not scaled_on_npu)


def _part_factors(names: Collection[str], config: OptimizerSettings, groups: Groups) -> dict[str, float]:
    """A later pattern wins."""
    factors: dict[str, float] = {}
    for part, rate in config.part_rates():
        # An adapter is in its own group, and in that of the layer that it adapts.
        among = {name: patterns for name, patterns in groups.items() if name == part or name not in LORA_GROUP}
        found = [name for name in names if (group_of(name, among) == part if part in groups else matches(name, part))]
        if not found:
            raise InputError(f"--part-lr {part} matches nothing that trains, as {first_few([*names], 2)} do")
        log.info("the peak learning rate of %s, %d tensor(s), is %g", part, len(found), rate)
        factors |= dict.fromkeys(found, rate / config.lr)
    return factors


@dataclass
class StepCounters:
    """The step's own state, which a checkpoint keeps."""

    loss_scale: float = 1.0
    steps_at_this_scale: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0


class TrainStep:
    """`model` is the one to call: sharded, replicated or plain. `blocks` are checked for gradients at the first step.

    `rate_factor` scales the scheduled learning rate, given the step.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        config: OptimizerSettings,
        total_steps: int,
        dtype: torch.dtype,
        *,
        blocks: Sequence[nn.Module] = (),
        rate_factor: Callable[[int], float] = lambda step: 1.0,
    ) -> None:
        self.model, self.optimizer, self.total_steps = unwrap(model), optimizer, total_steps
        self.counters = StepCounters(loss_scale=FP16_FIRST_SCALE if dtype == torch.float16 else 1.0)
        self.device, self.dtype = compute_device(model), dtype
        self._callable, self._config, self._rate_factor = model, config, rate_factor
        self._unchecked_blocks: Sequence[nn.Module] | None = blocks
        # The step that the weights and the optimizer are after; None while they change.
        self.finished: int | None = None

    def __call__(self, batch: Batch[S], loss_sum: Callable[[MicroBatch[S]], torch.Tensor]) -> dict[str, Any]:
        """Trains on a batch and returns its metrics. `loss_sum` returns a sum, not a mean. Every rank must call."""
        rate = learning_rate(batch.step, self.total_steps, self._config)
        if batch.count == 0:
            self._skip(batch.step, "all its rows were skipped")
            self.finished = batch.step
            return {"loss": math.nan, "lr": rate, "grad_norm": math.nan, "skipped_steps": self.counters.skipped}

        self._seed_dropout(batch.step)
        self.model.train()
        unchecked = self._unchecked_blocks if batch.micro_batches else None
        if batch.micro_batches:
            self._unchecked_blocks = None
        with nullcontext() if unchecked is None else expect_gradients(self.model, unchecked):
            loss = ranks.sum_over_ranks(self._accumulate(batch, loss_sum)).item() / (batch.count * batch.copies)

        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        norm = gradient_norm(gradients) / self.counters.loss_scale
        if self.dtype == torch.float16 and self.device.type == "npu" and any(ranks.gather(pop_hidden_overflow())):
            norm = math.inf
        if unchecked is not None and gradients and norm == 0:
            report_zero_gradient(loss)
        if math.isfinite(norm) and math.isfinite(loss):
            self.finished = None
            self._update(gradients, norm, rate * self._rate_factor(batch.step))
        else:
            self._handle_non_finite(batch.step, loss)
        self.optimizer.zero_grad()
        self.finished = batch.step
        skips = {"skipped_steps": self.counters.skipped} if self.counters.skipped else {}
        return {"loss": loss, "lr": rate, "grad_norm": norm} | skips | _by_source(batch)

    def _seed_dropout(self, step: int) -> None:
        seed = derive_seed(self._config.seed, step, ranks.rank())
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def _accumulate(self, batch: Batch[S], loss_sum: Callable[[MicroBatch[S]], torch.Tensor]) -> torch.Tensor:
        """Returns this rank's summed loss. Nothing in here waits for the device."""
        # FSDP and DDP average over the ranks, and the sum is wanted.
        factor = self.counters.loss_scale * ranks.world_size() / (batch.count * batch.copies)
        total = torch.zeros((), device=self.device)
        for micro_batch in batch.micro_batches:
            wrapper, is_last = self._callable, micro_batch is batch.micro_batches[-1]
            with wrapper.no_sync() if isinstance(wrapper, DistributedDataParallel) and not is_last else nullcontext():
                with mixed_precision(self.model, self.device, self.dtype):
                    loss = loss_sum(micro_batch).float()
                if loss.requires_grad:
                    (loss * factor).backward()
                else:  # Only a branch trains, and no rank took it.
                    reshard(self.model)
            total += loss.detach()
            mark_progress()
        return total

    def _update(self, gradients: list[torch.Tensor], norm: float, rate: float) -> None:
        counters, limit = self.counters, self._config.clip_grad
        factor = (min(1.0, limit / (norm + 1e-6)) if limit else 1.0) / counters.loss_scale
        if gradients and factor != 1:
            torch._foreach_mul_([local_part(gradient) for gradient in gradients], factor)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group.get("rate_factor", 1.0)
        self.optimizer.step()

        counters.skipped_in_a_row = 0
        counters.steps_at_this_scale += 1
        if self.dtype == torch.float16 and counters.steps_at_this_scale >= FP16_STEPS_BEFORE_GROWTH:
            counters.loss_scale, counters.steps_at_this_scale = counters.loss_scale * 2, 0

    def _handle_non_finite(self, step: int, loss: float) -> None:
        counters = self.counters
        if self.dtype == torch.float16 and math.isfinite(loss) and counters.loss_scale > 1:
            counters.loss_scale, counters.steps_at_this_scale = counters.loss_scale / 2, 0
            self._skip(step, f"fp16 overflowed; the loss scale is now {counters.loss_scale:g}")
            return
        cause = f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite"
        if self._config.on_non_finite == "stop":
            advice = (
                "Try --on-non-finite skip, or a lower --lr from a checkpoint before the loss rose: delete later ones"
            )
            raise on_every_rank(RunError(f"step {step}: {cause}. {advice}"))
        self._skip(step, cause)

    def _skip(self, step: int, cause: str) -> None:
        if self.counters.skipped_in_a_row + 1 >= MOST_SKIPS_IN_A_ROW:
            message = f"step {step}: {MOST_SKIPS_IN_A_ROW} steps in a row were skipped; the last because {cause}"
            raise on_every_rank(RunError(message))
        self.counters.skipped += 1
        self.counters.skipped_in_a_row += 1
        log.warning("step %d changed no weights (%d so far): %s", step, self.counters.skipped, cause)

    def warn_of_unreached_weights(self) -> None:
        reshard(self.model)
        weights = trainable_parameters(self.model)
        if unreached := [name for name, weight in weights.items() if not self.optimizer.state.get(weight)]:
            log.warning("no sample reached these trainable weights, so they are unchanged: %s", first_few(unreached))


def _by_source(batch: Batch[Any]) -> dict[str, float]:
    """Each source's percentage of the step's samples, and its loss where the recipe has noted the samples' own."""
    if not batch.sources:
        return {}
    samples = [sample for micro_batch in batch.micro_batches for sample in micro_batch.samples]
    noted = [sample for sample in samples if sample.loss is not None]
    totals = torch.zeros(len(batch.sources), 3)  # samples, the loss's divisor, the loss
    for sample in samples:
        totals[sample.source, 0] += 1
    for sample, loss in zip(
        noted, torch.stack([sample.loss for sample in noted]).tolist() if noted else (), strict=True
    ):
        totals[sample.source, 1:] += torch.tensor([sample.count, loss])
    found: dict[str, float] = {}
    totals = ranks.sum_over_ranks(totals) / batch.copies
    for name, (size, count, loss) in zip(batch.sources, totals.tolist(), strict=True):
        found |= {f"share/{name}": 100 * size / batch.samples} | ({f"loss/{name}": loss / count} if count else {})
    return found


def gradient_norm(gradients: Iterable[torch.Tensor]) -> float:
    """The norm over all gradients, plain or sharded over any meshes. Every rank must call this."""
    by_mesh = defaultdict(list)
    for gradient in gradients:
        by_mesh[getattr(gradient, "device_mesh", None)].append(gradient)
    return math.hypot(*(whole(nn.utils.get_total_norm(group)).item() for group in by_mesh.values()))
