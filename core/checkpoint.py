"""Saves a model as a Hugging Face folder, a tensor at a time, so that no rank holds the whole of it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from tunebook.core.destination import replacing_model_in
from tunebook.core.layout import piece_fetcher, published_layout, without_ties
from tunebook.core.model_files import copy_side_files
from tunebook.core.shards import from_each_rank, whole
from tunebook.core.tensor_files import Fetch, TensorInfo, write_model_files

DEFAULT_SHARD_BYTES = 5 * 2**30


@dataclass(frozen=True)
class Contents:
    """How to fill a folder. `write_weights` is given a way to `read` each whole tensor, which may be a collective."""

    write_side_files: Callable[[Path], None]
    write_weights: Callable[[Path, Fetch], None]
    read: Fetch


def save_model(
    model: PreTrainedModel,
    folder: Path | str,
    *,
    processor: Any = None,
    source: Path | None = None,
    extra_files: Sequence[str] = (),
    args: Mapping[str, Any] | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
) -> None:
    """Saves a transformers model, sharded or not, as it is in memory. Every rank must call this.

    The folder also gets the side files and `extra_files` of `source`, the processor, and `args` as args.json.
    """
    tensors = without_ties(model.state_dict(keep_vars=True))
    contents = model_contents(model, tensors, processor, source, extra_files, max_shard_bytes)
    write_folder(contents, replacing_model_in(Path(folder), args))


def model_contents(
    model: PreTrainedModel,
    tensors: Mapping[str, torch.Tensor],
    processor: Any,
    source: Path | None,
    extra_files: Sequence[str],
    max_shard_bytes: int,
) -> Contents:
    layout = published_layout(model, tensors)
    infos = {piece.name: TensorInfo(piece.shape, tensors[name].dtype) for name in layout for piece in layout[name]}

    def write_side_files(partial: Path) -> None:
        if model.can_generate():
            model.generation_config.save_pretrained(partial)
        if source:
            copy_side_files(source, partial, extra_files)
        model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
        model.config.save_pretrained(partial)
        if processor is not None:
            processor.save_pretrained(partial)

    def write_weights(partial: Path, read: Fetch) -> None:
        write_model_files(partial, infos, piece_fetcher(layout, read), max_shard_bytes)

    return Contents(write_side_files, write_weights, lambda name: whole(tensors[name]))


def write_folder(
    contents: Contents,
    destination: AbstractContextManager[Path],
    gather: Callable[[str | None], Sequence[str | None]] = from_each_rank,
) -> None:
    """Rank 0 enters `destination` and writes. It names each tensor to the others, which wait to take part in `read`."""
    if dist.is_initialized() and dist.get_rank() > 0:
        while (name := gather(None)[0]) is not None:
            contents.read(name)
        return

    def read_together(name: str) -> torch.Tensor:
        gather(name)
        return contents.read(name)

    with destination as partial:
        contents.write_side_files(partial)
        contents.write_weights(partial, read_together)
    gather(None)
