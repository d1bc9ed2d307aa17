"""A job's memory on each device, and the choice of a mesh where the flags leave it open."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig

from tunebook.settings.language import LanguageConfig, LoraSettings, MeshSettings
from tunebook.settings.mesh import Mesh
from tunebook.sources.models import Source
from tunebook.vlm.building.meta_model import build_without_weights, choose_storage
from tunebook.vlm.building.parts import Parts
from tunebook.vlm.building.self_check import FastPaths
from tunebook.vlm.planning.host import host_bytes
from tunebook.vlm.planning.trace import Tracer
from tunebook.vlm.planning.weights import Weights
from tunebook.vlm.planning.workload import Workload

GIB = 2**30
# Kept free for what no trace sees: the driver, communication, fragmentation and uneven routing.
HEADROOM_SHARE, LEAST_HEADROOM = 0.1, GIB
MOST_DEVICES = 4096
LEAST_SHARE_OF_ACTIVATIONS = 0.8


@dataclass(frozen=True)
class Job:
    model_config: PreTrainedConfig
    parts: Parts
    source: Source
    dtype: torch.dtype
    training: bool = True
    paths: FastPaths = field(default_factory=FastPaths)


@dataclass(frozen=True)
class Devices:
    count: int
    per_node: int
    usable: float  # bytes, without the headroom
    kind: str | None = None
    host_memory: float | None = None  # of a node


def usable_bytes(capacity: float) -> float:
    return max(0, capacity - max(HEADROOM_SHARE * capacity, LEAST_HEADROOM))


def capacity_for(usable: float) -> float:
    return max(usable / (1 - HEADROOM_SHARE), usable + LEAST_HEADROOM)


@dataclass(frozen=True)
class Plan:
    mesh: Mesh
    # weights, gradients, optimizer, activations, buffers, evaluation (in place of three of those), and their total
    per_device: dict[str, int]
    per_node: dict[str, int]
    fits_devices: bool
    fits_host: bool

    @property
    def fits(self) -> bool:
        return self.fits_devices and self.fits_host


class Planner:
    """Plans one job under any flags, and remembers what it has traced. It needs a process without a process group."""

    def __init__(self, job: Job, workload: Workload, after_trace: Callable[[], None] = lambda: None) -> None:
        self.job, self.workload, self._after_trace = job, workload, after_trace
        self._known: dict[object, Any] = {}

    def _once(self, key: object, work: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = work()
            self._after_trace()
        return self._known[key]

    def model(self, config: LanguageConfig) -> tuple[Weights, Tracer]:
        def build() -> tuple[Weights, Tracer]:
            attention = "eager" if config.attn_impl == "eager" else "sdpa"
            adapters = config if job.training else LoraSettings()
            model, _ = build_without_weights(job.model_config, job.parts, adapters, job.source, attention)
            choose_storage(model, job.parts, config, job.source, job.dtype, training=job.training)
            units = job.parts.units(model)
            weights = Weights(model, units, job.dtype)
            return weights, Tracer(model, units, job.parts, job.dtype, job.paths, on_cpu=config.device == "cpu")

        job = self.job
        found: tuple[Weights, Tracer] = self._once((config.lora_rank, config.quantize), build)
        return found

    def training_peak(self, config: LanguageConfig, mesh: Mesh) -> Counter[str]:
        """`activations` and `buffers`, beyond all the gradients."""
        (weights, tracer), data_ranks = self.model(config), mesh.world_size // mesh.cp_size
        micro_batches, accumulates = self.workload.micro_batches(config, data_ranks, padded=not self.job.paths.packing)
        # In a step of one micro-batch, the gradients appear only as the activations go.
        options = {"recompute": config.recompute, "with_gradients": not (accumulates or mesh.cpu_offload)}
        peaks = [
            self._once(
                (id(tracer), mesh, *options.values(), *map(id, samples)),
                lambda samples=samples: tracer.training_peak(mesh, samples, **options),  # type: ignore[misc]
            )
            for samples in micro_batches
        ]
        peak: Counter[str] = max(peaks, key=Counter.total, default=Counter()).copy()
        beyond = max(0, peak.total() - weights.stored(mesh)["gradients"] * options["with_gradients"])
        activations = min(peak["activations"], beyond)
        return Counter(activations=activations, buffers=beyond - activations + self._untraced(weights, mesh))

    def evaluation_peak(self, config: LanguageConfig, mesh: Mesh) -> int:
        weights, tracer = self.model(config)
        is_padded = not self.job.paths.packing or config.attn_impl == "eager"
        peaks = [
            self._once(
                (id(tracer), mesh, "evaluation", rows, *map(id, samples)),
                partial(tracer.evaluation_peak, mesh, samples, config.max_new_tokens, rows),
            )
            for samples, rows in self.workload.evaluation_batches(config, padded=is_padded)
        ]
        return max(peaks) + self._untraced(weights, mesh) if peaks else 0

    @staticmethod
    def _untraced(weights: Weights, mesh: Mesh) -> int:
        """A shortened stack has one layer to prefetch, and in a trace the host is the device."""
        prefetched = max(0, mesh.prefetch - 1) * weights.largest_gathered(mesh)
        return prefetched + mesh.cpu_offload * weights.largest_shard(mesh)

    def on_mesh(self, config: LanguageConfig, devices: Devices, mesh: Mesh) -> Plan:
        weights = self.model(config)[0]
        stored, step = weights.stored(mesh), self.training_peak(config, mesh)
        evaluation = self.evaluation_peak(config, mesh)
        resident = 0 if mesh.cpu_offload else stored["weights"] + stored["optimizer"]
        if mesh.world_size > 1 or mesh.cpu_offload:
            has_room = resident + evaluation + weights.gathered(mesh) <= devices.usable
            evaluation += weights.gathered(mesh) * (has_room and mesh.reshard_after_forward and evaluation > 0)
            mesh = replace(mesh, gather_for_evaluation=has_room or not mesh.reshard_after_forward)
        total = max(weights.on_device(mesh) + step.total(), resident + evaluation)
        per_node = host_bytes(weights, mesh, config, self.workload, min(devices.count, devices.per_node), devices.kind)
        fits_host = devices.host_memory is None or per_node["total"] <= devices.host_memory
        per_device = {**stored, **step, "evaluation": evaluation, "total": total}
        return Plan(mesh, per_device, per_node, total <= devices.usable, fits_host)

    def fitting(self, config: LanguageConfig, devices: Devices) -> Plan | None:
        """On the mesh with the least traffic that fits the devices."""
        weights = self.model(config)[0]
        for mesh in weights.meshes(config, devices.count, min(devices.count, devices.per_node)):
            room = devices.usable - weights.on_device(mesh)
            # The cheap checks come first.
            if room < weights.largest_gathered(mesh) or room < self.training_peak(config, mesh).total():
                continue
            if (plan := self.on_mesh(config, devices, mesh)).fits_devices:
                return plan
        return None

    def plan(self, config: LanguageConfig, devices: Devices) -> Plan:
        """One that fits; failing that, the one on the smallest mesh."""
        mesh = smallest_mesh(self.model(config)[0], config, devices)
        return self.fitting(config, devices) or self.on_mesh(config, devices, mesh)

    def fewest_devices(self, config: LanguageConfig, devices: Devices) -> int | None:
        """Between meshes of one kind a step's memory varies little, so one trace rules out many numbers."""
        weights, steps, activations = self.model(config)[0], dict[object, int](), list[int]()

        def may_fit(mesh: Mesh) -> bool:
            room = devices.usable - weights.on_device(mesh)
            kind = mesh.world_size > 1, mesh.ep_size, mesh.frozen_whole
            # Between kinds it is mostly the buffers that vary.
            least = steps.get(kind, LEAST_SHARE_OF_ACTIVATIONS * min(activations, default=0))
            if room >= max(weights.largest_gathered(mesh), least):
                step = self.training_peak(config, mesh)
                steps[kind] = step.total()
                activations.append(step["activations"])
                return room >= steps[kind] and self.on_mesh(config, devices, mesh).fits_devices
            return False

        for count in range(1, MOST_DEVICES + 1):
            if any(map(may_fit, weights.meshes(config, count, min(count, devices.per_node)))):
                return count
        return None


def smallest_mesh(weights: Weights, config: MeshSettings, devices: Devices) -> Mesh:
    if not (meshes := weights.meshes(config, devices.count, min(devices.count, devices.per_node))):
        config.mesh(devices.count).require_possible(weights.experts)
    return min(meshes, key=lambda mesh: weights.on_device(mesh) + weights.largest_gathered(mesh))
