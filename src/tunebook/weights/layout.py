"""The layouts in which a checkpoint may hold a model's base weights, and finding a slice in one."""

from collections.abc import Collection, Iterator, Mapping

import torch
from torch import nn
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from tunebook.core.errors import InputError
from tunebook.core.layout import (
    Convertible,
    Layout,
    Piece,
    conversions_of,
    published_layout,
    reverted_layout,
    without_ties,
)
from tunebook.model.lora import is_lora
from tunebook.model.parameters import plain_name, with_shapes_for_codes


def base_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and stored buffers that a checkpoint supplies, by plain name.

    A tied weight comes once, and a quantised one is on the meta device.
    """
    stored = with_shapes_for_codes(model, model.state_dict(keep_vars=True))
    return without_ties({plain_name(name): tensor for name, tensor in stored.items() if not is_lora(name)})


def native_layout(model: nn.Module) -> Layout:
    """Every tensor under the name and in the shape that it has in memory."""
    return {name: [Piece(name, tuple(tensor.shape))] for name, tensor in base_tensors(model).items()}


def known_layouts(model: nn.Module) -> Iterator[Layout]:
    """The published one, the native one, and the native names with the published splitting."""
    yield published_layout(model, tensors := base_tensors(model))
    yield native_layout(model)
    yield reverted_layout(model, tensors, [each for each in conversions_of(model) if isinstance(each, WeightConverter)])


def match_layout(model: nn.Module, on_disk: Collection[str]) -> Layout:
    """The layout of a checkpoint with these names. Tensors that it lacks get the names of its usual style."""
    tried = []
    for layout in known_layouts(model):
        tried.append((sum(is_stored(pieces, on_disk) for pieces in layout.values()), layout))
        if tried[-1][0] == len(layout):
            break
    return max(tried, key=lambda each: each[0])[1]


def published_names(model: nn.Module, names: Collection[str]) -> dict[str, str]:
    """The names after transformers' renamings are undone, without any splitting."""
    renamings = [conversion for conversion in conversions_of(model) if not isinstance(conversion, WeightConverter)]
    markers = {name: torch.empty(0) for name in names}
    reverted = {
        marker: name for name, marker in revert_weight_conversion(Convertible(model.config, renamings), markers).items()
    }
    return {name: reverted[marker] for name, marker in markers.items()}


def is_stored(pieces: list[Piece], on_disk: Collection[str]) -> bool:
    return all(piece.name in on_disk for piece in pieces)


def overlaps(pieces: list[Piece], wanted: range) -> list[tuple[Piece, range]]:
    """Which elements of which pieces make up the `wanted` run of the model's tensor, in order."""
    spans = [
        (piece, range(max(wanted.start - piece.start, 0), min(wanted.stop, piece.elements.stop) - piece.start))
        for piece in pieces
    ]
    return [(piece, span) for piece, span in spans if span]


def check_shapes(layout: Layout, shapes: Mapping[str, tuple[int, ...]], where: object) -> None:
    for piece in (piece for pieces in layout.values() for piece in pieces):
        if (found := shapes.get(piece.name, piece.shape)) != piece.shape:
            is_transposed = len(found) == 3 and (found[0], found[2], found[1]) == piece.shape
            raise InputError(
                f"{where}: {piece.name} has the shape {list(found)}, but the config asks for {list(piece.shape)}"
                + ". Load and save the model once with transformers, which transposes such experts" * is_transposed
            )
