"""The `plan` verb: memory per device, from the config alone."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tunebook.core.console import format_table, log
from tunebook.core.errors import InputError
from tunebook.core.files import write_json
from tunebook.core.hardware.dtype import DTYPES
from tunebook.core.mesh import Mesh
from tunebook.core.model.parameters import set_storage_dtypes
from tunebook.core.settings import LanguageConfig
from tunebook.core.sources.models import Source
from tunebook.core.sources.run_files import FORMAT_VERSION
from tunebook.core.vlm.activations import FP32_BYTES, decoder_activation_bytes
from tunebook.core.vlm.expert_parallel import expert_modules
from tunebook.core.vlm.loading import build_without_weights
from tunebook.core.vlm.parts import Parts

MOST_DEVICES = 4096
ON_HOST_WITH_OFFLOAD = ("weights", "gradients", "optimizer")


def planned_dtype(config: LanguageConfig, stored: torch.dtype | None) -> torch.dtype:
    """A plan is for an accelerator unless --device says cpu, wherever it is made."""
    return (
        DTYPES[config.dtype] if config.dtype else torch.float32 if config.device == "cpu" else stored or torch.bfloat16
    )


class Planner:
    """Takes a model on the meta device, with its adapters and its freezing, and the units that it would shard by."""

    def __init__(
        self, model: PreTrainedModel, units: Sequence[nn.Module], dtype: torch.dtype, activations: int
    ) -> None:
        set_storage_dtypes(model, dtype)
        self._dtype, self._activations = dtype, activations
        self.parameters = sum(weight.numel() for weight in model.parameters())
        self.trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self._kinds = Counter((weight.shape, weight.itemsize, weight.requires_grad) for weight in model.parameters())

        of_experts = {weight for module in expert_modules(model) for weight in module.parameters(recurse=False)}
        self.experts = max(map(len, of_experts), default=0)
        seen: set[nn.Parameter] = set()
        self._units: list[Counter[tuple[bool, bool]]] = []  # elements by (is an expert's, trains); the root is last
        for unit in [*units, model]:
            self._units.append(Counter())
            for weight in set(unit.parameters()) - seen:
                self._units[-1][weight in of_experts, weight.requires_grad] += weight.numel()
            seen.update(unit.parameters())

    def bytes_per_device(self, mesh: Mesh) -> dict[str, int]:
        """For the first rank: every shard is padded to the size of its. The first three are exact."""
        weights = trainable = 0
        for (shape, itemsize, trains), count in self._kinds.items():
            elements = count * math.ceil(shape[0] / mesh.shard_size) * math.prod(shape[1:])
            weights += elements * itemsize
            trainable += elements * trains
        return {
            "weights": weights,
            "gradients": trainable * FP32_BYTES,
            "optimizer": 2 * trainable * FP32_BYTES,
            "activations": self._activations,
            "buffers": self._buffer_bytes(mesh),
        }

    def _buffer_bytes(self, mesh: Mesh) -> int:
        """Whole layers that FSDP2 holds for a moment: gathered weights, and gradients on their way to be reduced."""

        def size(unit: Counter[tuple[bool, bool]], only_trainable: bool = False) -> int:
            parts = [
                (count, of_experts) for (of_experts, trains), count in unit.items() if trains or not only_trainable
            ]
            return sum(count // (mesh.ep_size if of_experts else 1) for count, of_experts in parts)

        if mesh.world_size == 1 and self._dtype == torch.float32 and not mesh.cpu_offload:
            return 0
        *inner, root = self._units
        largest = sorted(map(size, inner), reverse=True)
        # The running unit, and each one being fetched.
        gathered = size(root) + sum(largest[: 1 + max(1, mesh.prefetch)] if mesh.reshard_after_forward else largest)
        gradients = max(size(unit, only_trainable=True) for unit in self._units)
        return (gathered + gradients) * self._dtype.itemsize + gradients * FP32_BYTES

    def on_device(self, mesh: Mesh) -> int:
        parts = self.bytes_per_device(mesh)
        return sum(size for name, size in parts.items() if not (mesh.cpu_offload and name in ON_HOST_WITH_OFFLOAD))

    def fewest_devices(self, config: LanguageConfig, capacity: float) -> int | None:
        meshes = (config.mesh(count) for count in range(1, MOST_DEVICES + 1))
        return next(
            (m.world_size for m in meshes if not m.problem(self.experts) and self.on_device(m) <= capacity), None
        )


def plan_memory(
    model_config: PreTrainedConfig,
    parts: Parts,
    config: LanguageConfig,
    source: Source,
    tower_bytes: Callable[[PreTrainedModel, Any, torch.dtype], int],
) -> None:
    """The verb. `tower_bytes` estimates the tower's activations, given the model after freezing, config and dtype."""
    dtype = planned_dtype(config, model_config.dtype)
    model, _ = build_without_weights(model_config, parts, config, source)
    parts.freeze(model, config)
    report_plan(config, model, parts.units(model), dtype, tower_bytes(model, config, dtype))


def report_plan(
    config: LanguageConfig, model: PreTrainedModel, units: Sequence[nn.Module], dtype: torch.dtype, tower_bytes: int
) -> None:
    """Prints the plan, and writes plan.json if there is a --save. `tower_bytes` are the vision tower's activations."""
    if not (config.world_size and config.device_memory_gib):
        raise InputError("plan needs --world-size and --device-memory-gib")
    tokens = (config.micro_batch_size or 1) * config.seq_length
    activations = decoder_activation_bytes(model, tokens, dtype, recompute=config.recompute) + tower_bytes
    planner, mesh = Planner(model, units, dtype, activations), config.mesh(config.world_size)
    mesh.require_possible(planner.experts)
    if not planner.trainable:
        raise InputError("every parameter is frozen, so there is nothing to train")

    capacity, parts, total = config.device_memory_gib * 2**30, planner.bytes_per_device(mesh), planner.on_device(mesh)
    plan: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "parameters": planner.parameters,
        "trainable": planner.trainable,
        "bytes_per_device": parts | {"total": total},
        "fits": total <= capacity,
        "fewest_devices": planner.fewest_devices(config, capacity),
    }
    notes = dict.fromkeys(ON_HOST_WITH_OFFLOAD, "on the host" * mesh.cpu_offload)
    rows = [
        (name, f"{size / 2**30:.2f}", notes.get(name, "estimate")) for name, size in plan["bytes_per_device"].items()
    ]
    fewest = plan["fewest_devices"] or "no number: try --recompute, --ep-size, --lora-rank or a lower --seq-length"
    log.info(
        "%s parameters, %s trainable; %s tokens in a micro-batch",
        f"{planner.parameters:,}",
        f"{planner.trainable:,}",
        f"{tokens:,}",
    )
    log.info("%s", format_table(("per device", "GiB", ""), rows))
    verdict = "fits" if plan["fits"] else "does not fit"
    log.info(
        "This %s on %d device(s) of %g GiB. The fewest that would: %s",
        verdict,
        mesh.world_size,
        config.device_memory_gib,
        fewest,
    )
    if config.save:
        write_json(config.output_folder() / "plan.json", plan)
