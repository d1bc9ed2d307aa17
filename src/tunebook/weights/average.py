"""The mean of several tunings of one model.

The mean of adapters' factors would not give the mean of their updates. So the factors stand side by side, in one
adapter of a higher rank.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

from tunebook.core.errors import InputError, first_few
from tunebook.core.tensor_files import TensorFiles
from tunebook.model.lora import is_lora
from tunebook.sources.models import Source
from tunebook.weights.layout import base_tensors, check_shapes, is_stored, match_layout
from tunebook.weights.load import read_pieces
from tunebook.weights.overlays import Overlay, holders_of, stored_tensors


class _Member:
    def __init__(self, model: nn.Module, source: Source) -> None:
        self._model, self.source = model, source
        self.holders: dict[str, Overlay] = holders_of(model, source)

    @cached_property
    def _base(self) -> tuple[TensorFiles, Any, dict[str, torch.Tensor]]:
        files = TensorFiles.of_model(self.source.folder)
        layout = match_layout(self._model, files.tensors)
        check_shapes(layout, {name: info.shape for name, info in files.tensors.items()}, self.source.name)
        return files, layout, base_tensors(self._model)

    @cached_property
    def _first_names(self) -> dict[str, str]:
        """A tied weight has several names, and may be stored under the first alone."""
        first = {tensor: name for name, tensor in base_tensors(self._model).items()}
        return {name: first.get(tensor, name) for name, tensor in stored_tensors(self._model).items()}

    def strays(self) -> set[str]:
        """What it stores and the model has no place for, such as a further layer."""
        files, layout, _ = self._base
        return (
            files.tensors.keys() - {piece.name for pieces in layout.values() for piece in pieces} - {*self._first_names}
        )

    def lacking(self, names: set[str]) -> list[str]:
        files, layout, _ = self._base
        names = {self._first_names[name] for name in names - {*self.holders}} - {*self.holders}
        return sorted(name for name in names if not is_stored(layout[name], files.tensors))

    def read(self, name: str) -> torch.Tensor:
        if (name := name if name in self.holders else self._first_names[name]) in self.holders:
            return self.holders[name].read(name).float()
        files, layout, tensors = self._base
        value = torch.empty(tensors[name].shape)
        read_pieces(files, layout[name], range(value.numel()), value)
        return value


class Average:
    """Of a source and its `others`. `names` are the tensors that may differ from those in its folder."""

    def __init__(self, empty_model: nn.Module, source: Source) -> None:
        self._model, self._members = empty_model, [_Member(empty_model, each) for each in (source, *source.others)]
        self.names = {name for member in self._members for name in member.holders}
        if not source.tuning and any(other.folder != source.folder for other in source.others):
            self.names |= {name for name, tensor in base_tensors(empty_model).items() if tensor.is_floating_point()}
        for member in self._members:
            if lacking := member.lacking(self.names) or sorted(member.strays() - self._members[0].strays()):
                raise InputError(f"{member.source.name} is another model than {source.name}: see {first_few(lacking)}")

    def read(self, name: str) -> torch.Tensor:
        if not is_lora(name):
            first = self._members[0].read(name)  # What is the same in all keeps its bits.
            return first + sum(member.read(name) - first for member in self._members[1:]) / len(self._members)
        factors = [member.read(name) for member in self._members]
        if ".lora_B." in name:  # [out, rank x experts]
            return torch.cat(factors, dim=1)
        experts = getattr(self._model.get_submodule(name.partition(".lora_A.")[0]), "num_experts", 1)
        return torch.cat([each.unflatten(0, (experts, -1)) for each in factors], dim=1).flatten(0, 1)


def widened_shape(name: str, shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    if not is_lora(name):
        return shape
    return (shape[0], count * shape[1], *shape[2:]) if ".lora_B." in name else (count * shape[0], *shape[1:])


def widened_settings(lora: Mapping[str, Any], count: int) -> dict[str, Any]:
    """The higher rank divides the scale by `count`, or with rsLoRA by its root."""
    rest = math.sqrt(count) if lora.get("use_rslora") else 1
    return {
        **lora,
        "r": count * lora["r"],
        "rank_pattern": {names: count * rank for names, rank in (lora.get("rank_pattern") or {}).items()},
        "lora_alpha": lora["lora_alpha"] / rest,
        "alpha_pattern": {names: alpha / rest for names, alpha in (lora.get("alpha_pattern") or {}).items()},
    }
