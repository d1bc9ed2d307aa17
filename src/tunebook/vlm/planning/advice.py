"""The fastest flags with which a job fits its devices."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from operator import or_
from typing import Any

from tunebook.core.errors import InputError
from tunebook.settings.language import LanguageConfig, LoraSettings, MeshSettings
from tunebook.settings.marks import flag
from tunebook.vlm.planning.planner import GIB, Devices, Plan, Planner

Change = dict[str, Any]

OPEN_MESH = {
    name: getattr(MeshSettings, name)
    for name in ("shard_size", "ep_size", "frozen_weights", "reshard_after_forward", "prefetch")
}
ADVISED_RANK = 8
# These two give other results. All other advice only costs time.
CONSEQUENCES = {
    "lora_rank": "trains adapters, which want a higher --lr, instead of the decoder",
    "quantize": "rounds the frozen decoder to 4 bits, with the extra `quantize`",
}


@dataclass(frozen=True)
class Advice:
    flags: list[str]
    plan: Plan
    consequences: list[str]

    def __str__(self) -> str:
        host = f", and {self.plan.per_node['total'] / GIB:,.0f} GiB of a node's memory" * self.plan.mesh.cpu_offload
        effect = (
            f"It {' and '.join(self.consequences)}"
            if self.consequences
            else "It trains the same weights on the same batches"
        )
        return f"{' '.join(self.flags)}\n    This needs {self.plan.per_device['total'] / GIB:.1f} GiB{host}. {effect}."


def advise(planner: Planner, config: LanguageConfig, devices: Devices) -> list[Advice]:
    """The fastest way that keeps the results. If that takes offloading or there is none, also one that changes them."""
    exact = [*_exact_changes(planner, config, devices)]
    if advice := _search(planner, config, devices, exact):
        return [advice]
    # Each of these comes first in its search, since it is often enough by itself.
    inexact = accumulate(_inexact_changes(planner, config), or_)
    found = [next(filter(None, (_search(planner, config, devices, [change, *exact]) for change in inexact)), None)]
    if not config.cpu_offload:
        found.append(_search(planner, config, devices, [OPEN_MESH | {"cpu_offload": True}, *exact]))
    return [*filter(None, found)]


def describe(advice: list[Advice]) -> str:
    if not advice:
        return "No flags make it fit. Try a lower --seq-length, smaller images or more devices."
    return "The fastest flags with which it fits:\n  " + "\n  Slower: ".join(map(str, advice))


def _exact_changes(planner: Planner, config: LanguageConfig, devices: Devices) -> Iterator[Change]:
    """From the one that costs the least time to the one that costs the most."""
    yield {}
    yield OPEN_MESH
    if config.eval_batch_size or not planner.job.paths.packing:  # Otherwise the cache takes only what is free.
        yield from ({"eval_batch_size": size} for size in _halves(config.planned_rows, 1))
    if devices.host_memory and planner.job.training:
        yield {"save_mode": "sync"}
        yield {"num_workers": min(1, config.num_workers if config.num_workers is not None else 1)}
    if longest := planner.workload.longest:
        yield from ({"micro_batch_tokens": size} for size in _halves(config.largest_micro_batch, longest))
        yield {"recompute": True}
    heads = planner.model(config)[0].heads
    if planner.job.paths.packing and config.attn_impl in ("auto", "sdpa"):
        sizes = range(config.cp_size + 1, devices.count + 1)
        yield from ({"cp_size": size} for size in sizes if not (devices.count % size or heads % size))


def _inexact_changes(planner: Planner, config: LoraSettings) -> Iterator[Change]:
    if planner.job.training and not (config.lora_rank or planner.job.source.tuning):
        yield {"lora_rank": ADVISED_RANK}
    if config.quantize == "none":
        yield {"quantize": "nf4"}


def _halves(start: int, least: int) -> Iterator[int]:
    while start > least:
        yield (start := max(least, start // 2))


def _search(planner: Planner, config: LanguageConfig, devices: Devices, changes: list[Change]) -> Advice | None:
    """The fewest of the first `changes` that are enough, without those of them that it then does not need."""

    def applied(chosen: list[Change]) -> LanguageConfig:
        return replace(config, **dict(chain.from_iterable(change.items() for change in chosen)))

    def fitting(chosen: list[Change]) -> Plan | None:
        try:
            plan = planner.fitting(applied(chosen), devices)
        except InputError:  # These flags do not go together, or not with this model.
            return None
        return plan if plan and plan.fits else None

    if not (count := next((count for count in range(1, len(changes) + 1) if fitting(changes[:count])), 0)):
        return None
    chosen = changes[:count]
    for number in reversed(range(count - 1)):
        if fitting(fewer := chosen[:number] + chosen[number + 1 :]):
            chosen = fewer
    plan, better = fitting(chosen), applied(chosen)
    assert plan

    wanted = {name: getattr(better, name) for change in chosen for name in change}
    wanted = {name: value for name, value in wanted.items() if value != getattr(config, name)}
    if devices.count > 1:
        mesh, frozen = plan.mesh, "whole" if plan.mesh.frozen_whole else "sharded"
        wanted |= {"shard_size": mesh.shard_size, "ep_size": mesh.ep_size, "frozen_weights": frozen}
    words = [word for name, value in wanted.items() for word in ([flag(name)] + [str(value)] * (value is not True))]
    return Advice(words, plan, [consequence for name, consequence in CONSEQUENCES.items() if name in wanted])
