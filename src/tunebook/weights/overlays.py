"""Tuned weights that lie on top of a base model: a checkpoint's, an adapter's or a tuner's."""

import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import IO, Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from tunebook.core.errors import InputError, first_few
from tunebook.core.model_files import PEFT_FILES, TUNED_FILES
from tunebook.core.shards import assign
from tunebook.core.tensor_files import TensorFiles
from tunebook.model.experts import file_shapes, from_file_layout
from tunebook.model.lora import ADAPTER, is_lora
from tunebook.sources.models import Source
from tunebook.sources.run_files import CHECKPOINT_FILE
from tunebook.weights.adapters import PEFT_PREFIX, AdapterFile, stored_name
from tunebook.weights.checkpoint_index import INDEX_FILE, read_index
from tunebook.weights.checksums import find_damage
from tunebook.weights.layout import published_names

WEIGHTS_PREFIX = "model/"


def peft_keys(model: nn.Module) -> dict[str, str]:
    """Each tensor's key in adapter_model.safetensors.

    peft renames an adapter's keys as if they were a published checkpoint's. Under the names that they have in memory,
    some would be renamed a second time and then ignored. It knows only the renamings that go with a model's type.
    """
    names = list(model.state_dict())
    is_renamed = get_checkpoint_conversion_mapping(getattr(model.config, "model_type", "")) is not None
    renamed = published_names(model, [*filter(is_lora, names)]) if is_renamed else {}
    return {name: _peft_key(renamed.get(name, name)) for name in names}


def _peft_key(name: str) -> str:
    return PEFT_PREFIX + (name.replace(f".{ADAPTER}.", ".") if is_lora(name) else name)


class CheckpointReader(dcp.FileSystemReader):
    """Reads any part of a distributed checkpoint, in one process, whatever ranks wrote it."""

    @cache  # noqa: B019
    def _metadata(self) -> Metadata:
        path = Path(self.path, INDEX_FILE)
        with self.fs.create_stream(path, "rb") as file:
            return read_index(cast(IO[bytes], file), path)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        entries = self.read_metadata().state_dict_metadata.items()
        return {key: tuple(entry.size) for key, entry in entries if isinstance(entry, TensorStorageMetadata)}

    def fill(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Of a sharded tensor, reads only this rank's part. A factor that is laid out by expert is read whole."""
        shapes = self.shapes()
        by_expert = [key for key, tensor in tensors.items() if len(shapes[key]) < tensor.ndim]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load({key: tensors[key] for key in tensors if key not in by_expert}, storage_reader=self, no_dist=True)
            for key in by_expert:
                value = torch.empty(shapes[key], dtype=tensors[key].dtype)
                dcp.load({key: value}, storage_reader=self, no_dist=True)
                _assign_stored(tensors[key], value)


def _assign_stored(tensor: torch.Tensor, value: torch.Tensor) -> None:
    assign(tensor, from_file_layout(value, len(tensor)) if value.ndim < tensor.ndim else value)


class Overlay:
    """A folder's tensors, by stored name. Each must have a place in `model`."""

    def __init__(self, folder: Path, model: nn.Module, reader: CheckpointReader | None = None) -> None:
        self._reader: CheckpointReader | AdapterFile | TensorFiles
        if (folder / CHECKPOINT_FILE).is_file():
            self._reader = reader or CheckpointReader(folder)
            shapes = {key: shape for key, shape in self._reader.shapes().items() if key.startswith(WEIGHTS_PREFIX)}
            self._keys = {key.removeprefix(WEIGHTS_PREFIX): key for key in shapes}
        elif (folder / PEFT_FILES[0]).is_file():
            self._reader = AdapterFile(folder, model)
            shapes = self._reader.shapes()
            self._keys = {name: name for name in shapes}
        else:
            self._reader = TensorFiles([folder / TUNED_FILES[1]])
            shapes = {key: info.shape for key, info in self._reader.tensors.items()}
            self._keys = {stored_name(key): key for key in shapes}
        self.shapes = {name: shapes[key] for name, key in self._keys.items()}

        self._tensors = stored_tensors(model)
        expected = {stored_name(name): shape for name, shape in file_shapes(model).items()}
        if misfits := sorted(name for name, shape in self.shapes.items() if tuple(shape) != expected.get(name)):
            first = misfits[0]
            sizes = (
                f". The first is {list(self.shapes[first])}, not {list(expected[first])}" if first in expected else ""
            )
            raise InputError(f"{folder} does not fit this model: see {first_few(misfits)}{sizes}")

    def read(self, name: str) -> torch.Tensor:
        if not isinstance(self._reader, CheckpointReader):
            return self._reader.read(self._keys[name])
        value = torch.empty(self.shapes[name], dtype=torch.float32)
        self._reader.fill({self._keys[name]: value})
        return value

    def load(self) -> None:
        if isinstance(self._reader, CheckpointReader):
            self._reader.fill({key: self._tensors[name].detach() for name, key in self._keys.items()})
        else:
            for name in self._keys:
                _assign_stored(self._tensors[name], self.read(name))


def open_overlays(model: nn.Module, source: Source) -> list[Overlay]:
    """The source's checkpoints and adapters, in order. Every rank must call this."""
    for folder in source.overlays:
        if (folder / CHECKPOINT_FILE).is_file() and (damage := find_damage(folder)):
            raise InputError(f"{folder} is damaged ({damage}); --load an earlier checkpoint")
    overlays = [Overlay(folder, model) for folder in source.overlays]
    factors = filter(is_lora, model.state_dict()) if "peft_type" in (source.tuning or ()) else ()
    if absent := [name for name in factors if not any(name in overlay.shapes for overlay in overlays)]:
        raise InputError(f"the adapter in {source.name} lacks {first_few(absent)}")
    return overlays


def holders_of(model: nn.Module, source: Source) -> dict[str, Overlay]:
    """By stored name, the last overlay that has each tensor."""
    return {name: overlay for overlay in open_overlays(model, source) for name in overlay.shapes}


def load_overlays(model: nn.Module, source: Source) -> set[str]:
    """Applies them, and returns the stored names that they held."""
    overlays = open_overlays(model, source)
    for overlay in overlays:
        overlay.load()
    return {name for overlay in overlays for name in overlay.shapes}


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and stored buffers, adapters included, by stored name."""
    return {stored_name(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}


def overlaid_names(model: nn.Module, source: Source) -> set[str]:
    """The base's tensors that the overlays replace, as far as they are downloaded. Every rank must call this."""
    is_here = all(
        any(folder.glob("*.safetensors")) or (folder / CHECKPOINT_FILE).is_file() for folder in source.overlays
    )
    return {name for overlay in open_overlays(model, source) for name in overlay.shapes} if is_here else set()
