"""Brings a large model up: built on the meta device, then each rank reads its own slices."""

from collections.abc import Callable

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from tunebook.console import track
from tunebook.core.errors import InputError, first_few, log
from tunebook.core.init import initialise_parameters, looks_uninitialised
from tunebook.core.layout import Piece
from tunebook.core.shards import local_part, local_range
from tunebook.core.tensor_files import TensorFiles
from tunebook.model import nf4
from tunebook.model.lora import reset_lora
from tunebook.settings.common import ModelSettings
from tunebook.sources.models import Source
from tunebook.weights.adapters import stored_name
from tunebook.weights.layout import base_tensors, check_shapes, is_stored, match_layout, overlaps
from tunebook.weights.overlays import load_overlays

BLOCKS_AT_ONCE = 2**16


def build_empty(build: Callable[[PreTrainedConfig], PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """Parameters on the meta device. Buffers are real, since rotary frequencies are in no checkpoint."""
    with init_empty_weights(include_buffers=False), no_init_weights():
        model = build(config)
    model.tie_weights()
    return model


def load_weights(
    model: PreTrainedModel,
    source: Source,
    device: torch.device,
    config: ModelSettings,
    *,
    embedding_std: float | None = None,
    on_host: bool = False,
) -> set[str]:
    """Fills a model from `build_empty`, sharded or not. Returns the names that differ from the base folder's.

    With `on_host`, for CPU offload, only the buffers go to the device. Every rank must call this.
    """
    files = TensorFiles.of_model(source.folder)
    layout = match_layout(model, files.tensors)
    check_shapes(layout, {name: info.shape for name, info in files.tensors.items()}, source.folder)
    if unused := sorted(files.tensors.keys() - {piece.name for pieces in layout.values() for piece in pieces}):
        log.info("the model does not use %s; the export carries them over", first_few(unused))

    materialise(model, device, on_host)
    tensors, quantized = base_tensors(model), nf4.quantized_weights(model)
    stored = [name for name in tensors if is_stored(layout[name], files.tensors)]
    if absent := sorted(quantized.keys() - stored):
        raise InputError(f"the checkpoint lacks {first_few(absent)}, so it cannot be quantised")
    for name in track(stored, "loading weights", len(stored)):
        if name in quantized:
            _read_quantized(files, layout[name], quantized[name], device)
        else:
            read_pieces(files, layout[name], local_range(tensors[name]), local_part(tensors[name]))

    reset_lora(model, config.seed)
    overlaid = load_overlays(model, source)

    lacking = tensors.keys() - stored - overlaid
    missing = [name for name in model.state_dict() if stored_name(name) in lacking]
    initialised = initialise_parameters(
        model, config.init_strategy, missing, seed=config.seed, embedding_std=embedding_std
    )
    return overlaid | set(map(stored_name, initialised))


def read_pieces(files: TensorFiles, pieces: list[Piece], wanted: range, destination: torch.Tensor) -> None:
    flat, done = destination.view(-1), 0
    for piece, span in overlaps(pieces, wanted):
        flat[done : done + len(span)] = files.read_flat(piece.name, span)
        done += len(span)


def _read_quantized(files: TensorFiles, pieces: list[Piece], weight: nf4.Quantized, device: torch.device) -> None:
    """This rank's blocks, a few million values at a time."""
    mine, scales = local_range(weight.scales), local_part(weight.scales).view(-1)
    codes = local_part(weight.codes).flatten(0, -2)
    for start in range(0, len(mine), BLOCKS_AT_ONCE):
        blocks = mine[start : start + BLOCKS_AT_ONCE]
        values = scales.new_empty(len(blocks) * nf4.BLOCK, device=device)
        read_pieces(files, pieces, range(blocks.start * nf4.BLOCK, blocks.stop * nf4.BLOCK), values)
        if looks_uninitialised(values):
            raise InputError(f"the checkpoint has NaN, infinite or huge values in {pieces[0].name}. Check --load")
        for destination, encoded in zip((codes, scales), nf4.encode(values), strict=True):
            destination[start : start + len(blocks)].view(-1).copy_(encoded)


def materialise(model: nn.Module, device: torch.device, on_host: bool = False) -> None:
    """`to_empty`, which on its own would leave garbage in the buffers and untie tied weights."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    # Swapping keeps each parameter's identity, and with it the ties.
    swapped = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to_empty(device="cpu" if on_host else device)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapped)
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer.to(device))
