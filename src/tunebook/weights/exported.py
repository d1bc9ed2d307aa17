"""Ties scores to an export's weights, which rounding and merging make differ from the trained ones."""

import hashlib
import math
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch
from torch import nn

from tunebook.console import track
from tunebook.core.model_files import is_model_file
from tunebook.core.shards import assign, local_part, local_range
from tunebook.core.tensor_files import TensorFiles
from tunebook.hardware import ranks
from tunebook.model.lora import adapted_weights, lora_factors
from tunebook.model.nf4 import quantized_weights
from tunebook.model.parallel import reshard
from tunebook.sources.run_files import read_settings
from tunebook.weights.layout import base_tensors, match_layout
from tunebook.weights.load import read_pieces

BLOCK_VALUES, BLOCKS_PER_TENSOR = 2**13, 8


def is_converted(export: Path) -> bool:
    """Whether a run's export may differ from its weights in memory. Adapters are written in fp32, as they are."""
    if not (export / "config.json").is_file():
        return False
    dtypes = {info.dtype for info in _tensor_files(export).tensors.values()}
    return bool(read_settings(export).get("merge") or dtypes & {torch.bfloat16, torch.float16})


def have_same_weights(first: Path, second: Path) -> bool:
    """Whatever their tensors are called, and however they are divided into files."""
    return _digests(first) == _digests(second)


def _tensor_files(folder: Path) -> TensorFiles:
    return TensorFiles([path for path in sorted(folder.glob("*.safetensors")) if is_model_file(path.name)])


def _digests(folder: Path) -> list[bytes]:
    """Of a large tensor it reads blocks from all over. Another step, a merge or a rounding changes most values."""
    files, digests = _tensor_files(folder), []
    for name, info in files.tensors.items():
        count, total = math.prod(info.shape), hashlib.sha256()
        for start in range(0, count, max(BLOCK_VALUES, count // BLOCKS_PER_TENSOR)):
            block = files.read_flat(name, range(start, min(start + BLOCK_VALUES, count)))
            total.update(block.view(torch.uint8).numpy().data)
        digests.append(total.digest())
    return sorted(digests)


def load_exported_weights(model: nn.Module, export: Path, changed: Collection[str], *, is_shared: bool) -> bool:
    """Makes the model that was just exported compute what the export does. Every rank must call this.

    `changed` names frozen weights that the base model lacks. Returns False for a 4-bit model, which cannot hold them.
    """
    is_whole, differs = ranks.on_main(lambda: ((export / "config.json").is_file(), is_converted(export)))
    if is_whole and quantized_weights(model):
        return False
    if not differs:
        return True
    reshard(model)
    adapters = adapted_weights(model)
    tensors = {
        name: tensor
        for name, tensor in base_tensors(model).items()
        if tensor.requires_grad or name in changed or name in adapters or not isinstance(tensor, nn.Parameter)
    }
    is_shared = is_shared and all(ranks.gather((export / "config.json").is_file()))
    files = TensorFiles.of_model(export) if is_shared or ranks.is_main() else TensorFiles([])
    layout = match_layout(model, files.tensors)

    def read_whole(name: str) -> torch.Tensor:
        return torch.cat([files.read(piece.name).flatten() for piece in layout[name]])

    for name, tensor in track(tensors.items(), "loading the export", len(tensors)):
        if is_shared:
            read_pieces(files, layout[name], local_range(tensor), local_part(tensor))
        else:
            assign(tensor, ranks.on_main(partial(read_whole, name)))
    for layer in adapters.values():  # They are in the weights now.
        local_part(model.get_parameter(lora_factors(layer)[1])).zero_()
    return True
