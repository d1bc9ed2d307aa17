"""Where a model's tensors lie on disk. The names and the splitting are transformers' own."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from tunebook.core.errors import InputError
from tunebook.core.tensor_files import Fetch


@dataclass(frozen=True)
class Piece:
    """A tensor on disk that is a run of a model's flattened tensor: all of it, or one expert's matrix."""

    name: str
    shape: tuple[int, ...]
    start: int = 0

    @property
    def elements(self) -> range:
        return range(self.start, self.start + math.prod(self.shape))


Layout = dict[str, list[Piece]]


def without_ties(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A tied weight keeps its first name."""
    first_names: dict[torch.Tensor, str] = {}
    for name, tensor in tensors.items():
        first_names.setdefault(tensor, name)
    return {name: tensor for tensor, name in first_names.items()}


def published_layout(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> Layout:
    """What `save_pretrained` writes for these tensors of a new model."""
    return reverted_layout(model, tensors, conversions_of(model))


def conversions_of(model: nn.Module) -> list[Any]:
    # Some are found by the name of the model's class, which FSDP2 replaces.
    unsharded: nn.Module = object.__new__(type(model).__bases__[-1] if isinstance(model, FSDPModule) else type(model))
    vars(unsharded).update(vars(model))
    return [item for item in get_model_conversion_mapping(unsharded, add_legacy=False) if not _is_for_loading(item)]


def _is_for_loading(conversion: Any) -> bool:
    """It applies only to some checkpoints, which their names or shapes give away."""
    by_shape = any(getattr(step, "check_dims", False) for step in getattr(conversion, "operations", ()))
    return by_shape or type(conversion) is PrefixChange


@dataclass
class Convertible:
    """The two attributes of a model that `revert_weight_conversion` reads."""

    config: Any
    _weight_conversions: list[Any]


def reverted_layout(model: nn.Module, tensors: Mapping[str, torch.Tensor], conversions: list[Any]) -> Layout:
    convertible = Convertible(model.config, conversions)
    empties = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
    # A tensor that is only renamed comes back as the same object.
    renamed = {tensor: name for name, tensor in revert_weight_conversion(convertible, empties).items()}
    layout = {
        name: [Piece(renamed[empty], tuple(empty.shape))]
        if empty in renamed
        else _split(convertible, name, empty.shape)
        for name, empty in empties.items()
    }
    # Tensors that would be joined on disk keep their own names, which transformers loads as well.
    uses = Counter(piece.name for pieces in layout.values() for piece in pieces)
    return {
        name: pieces if uses[pieces[0].name] == 1 else [Piece(name, tuple(tensors[name].shape))]
        for name, pieces in layout.items()
    }


def _split(convertible: Convertible, name: str, shape: torch.Size) -> list[Piece]:
    """Sends the numbers of a tensor's rows through the conversion, to see where each row lands."""
    row = shape[1:][-1:]  # a vector's rows are single elements
    rows = shape[: len(shape) - len(row)]
    numbers = torch.arange(math.prod(rows)).view(*rows, *[1] * len(row))
    pieces = []
    for disk_name, part in revert_weight_conversion(convertible, {name: numbers}).items():
        first = int(part.flatten()[0])
        in_order = torch.equal(part.flatten(), torch.arange(first, first + part.numel()))
        if not in_order or (row and part.shape[-1] != 1):
            raise InputError(f"{name} is reordered on disk, so it cannot be read in slices")
        pieces.append(Piece(disk_name, (*part.shape[: part.ndim - len(row)], *row), first * math.prod(row)))
    return sorted(pieces, key=lambda piece: piece.start)


def piece_fetcher(layout: Layout, get: Fetch) -> Fetch:
    """Serves tensors by their names on disk. Pieces of one tensor come in a row, so it is fetched once."""
    owners = {piece.name: (name, piece) for name, pieces in layout.items() for piece in pieces}
    get_flat = lru_cache(maxsize=1)(lambda name: get(name).flatten())

    def fetch(disk_name: str) -> torch.Tensor:
        name, piece = owners[disk_name]
        return get_flat(name)[piece.start : piece.elements.stop].view(piece.shape)

    return fetch
