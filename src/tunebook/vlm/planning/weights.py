"""The bytes that weights, gradients and the optimizer take on any mesh, and the meshes that the flags leave open."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from tunebook.core.errors import InputError
from tunebook.model.experts import find_experts, lay_out_by_expert
from tunebook.model.parameters import unquantized_parameters
from tunebook.settings.language import MeshSettings
from tunebook.settings.mesh import Mesh

FP32_BYTES = 4


class _Kind(NamedTuple):
    """Of a parameter."""

    shape: torch.Size
    itemsize: int
    trains: bool
    by_expert: bool

    def is_whole(self, mesh: Mesh) -> bool:
        """Whether it is never gathered."""
        group = mesh.shard_size // (mesh.ep_size if self.by_expert else 1)
        return not self.trains and (mesh.frozen_whole or (group == 1 and not mesh.cpu_offload))

    def elements_in_use(self, mesh: Mesh) -> int:
        return self.shape.numel() // (mesh.ep_size if self.by_expert else 1)

    def elements_stored(self, mesh: Mesh) -> int:
        """On the first rank: every shard is padded to the size of its."""
        if self.is_whole(mesh):
            return self.elements_in_use(mesh)
        return math.ceil(self.shape[0] / mesh.shard_size) * math.prod(self.shape[1:])


class Weights:
    """Takes a model on the meta device after `choose_storage`, and the units that it would shard by."""

    def __init__(self, model: Any, units: Sequence[nn.Module], dtype: torch.dtype) -> None:
        self._dtype, self.heads = dtype, model.config.get_text_config().num_attention_heads
        whole = unquantized_parameters(model).values()
        self.parameters = sum(weight.numel() for weight in whole)
        self.trainable = sum(weight.numel() for weight in whole if weight.requires_grad)

        all_experts = find_experts(model)
        for experts in all_experts:
            lay_out_by_expert(experts)
        self.experts = max((experts.module.num_experts for experts in all_experts), default=0)
        self._experts_train = any(w.requires_grad for experts in all_experts for w in experts.module.parameters())
        by_expert = {getattr(*place) for experts in all_experts for place in experts.places()}
        seen: set[nn.Parameter] = set()
        self._units: list[Counter[_Kind]] = []  # the root is last
        for unit in [*units, model]:
            own = set(unit.parameters()) - seen
            self._units.append(Counter(_Kind(w.shape, w.itemsize, w.requires_grad, w in by_expert) for w in own))
            seen |= own
        self._kinds = sum(self._units, Counter[_Kind]())

    def stored(self, mesh: Mesh) -> dict[str, int]:
        """By the first rank, to the byte. With --cpu-offload they are on the host."""
        stored = {kind: count * kind.elements_stored(mesh) for kind, count in self._kinds.items()}
        trainable = sum(elements for kind, elements in stored.items() if kind.trains)
        return {
            "weights": sum(elements * kind.itemsize for kind, elements in stored.items()),
            "gradients": trainable * FP32_BYTES,
            "optimizer": 2 * trainable * FP32_BYTES,
        }

    def on_device(self, mesh: Mesh) -> int:
        return 0 if mesh.cpu_offload else sum(self.stored(mesh).values())

    def gathered(self, mesh: Mesh) -> int:
        """The bytes of all units at once, where they are gathered or cast."""
        return self._copied(self._kinds, mesh)

    def largest_gathered(self, mesh: Mesh) -> int:
        return max(self._copied(unit, mesh) for unit in self._units)

    def largest_shard(self, mesh: Mesh) -> int:
        return max(
            sum(n * kind.elements_stored(mesh) * kind.itemsize for kind, n in each.items()) for each in self._units
        )

    def _copied(self, unit: Counter[_Kind], mesh: Mesh) -> int:
        copied = {kind: count * kind.elements_in_use(mesh) for kind, count in unit.items() if not kind.is_whole(mesh)}
        return sum(elements * min(kind.itemsize, self._dtype.itemsize) for kind, elements in copied.items())

    def meshes(self, config: MeshSettings, world_size: int, node_size: int) -> list[Mesh]:
        """Those that the flags allow, from the least traffic to the most."""
        if self.heads % config.cp_size:
            raise InputError(f"--cp-size {config.cp_size} does not divide the decoder's {self.heads} attention heads")
        candidates = self._candidates(config, world_size, node_size) if world_size > 1 else [config.mesh(1)]
        return [mesh for mesh in candidates if not mesh.problem(self.experts)]

    def _candidates(self, config: MeshSettings, world_size: int, node_size: int) -> Iterator[Mesh]:
        plain = config.mesh(world_size)
        is_open = config.frozen_weights == "auto" and not (config.shard_size or config.cpu_offload)
        wholes = (True, False) if is_open else (plain.frozen_whole,)
        if config.ep_size is None and self.experts:
            if wholes[0] and not self._experts_train:
                yield replace(plain, frozen_whole=True)
            # Tokens travel only inside a node, where the links are fast.
            shard_size = config.shard_size or math.gcd(world_size, self.experts)
            if (ep_size := math.gcd(shard_size, node_size)) > 1:
                yield from (replace(plain, shard_size=shard_size, ep_size=ep_size, frozen_whole=w) for w in wholes)
        yield from (replace(plain, frozen_whole=whole) for whole in wholes)
