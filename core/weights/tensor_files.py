"""Sharded safetensors, read a slice at a time and written a tensor at a time."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from tunebook.core.errors import InputError
from tunebook.core.files import read_json, write_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorFiles:
    """The tensors of some safetensors files. `tensors` describes them without reading any."""

    def __init__(self, paths: list[Path]) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self._places: dict[str, tuple[Path, int]] = {}
        for path in paths:
            self._add(path)

    @classmethod
    def of_model(cls, folder: Path) -> "TensorFiles":
        if (folder / INDEX_FILE).is_file():
            names = set(read_json(folder / INDEX_FILE)["weight_map"].values())
            return cls([folder / name for name in sorted(names)])
        if not (folder / SINGLE_FILE).is_file():
            raise InputError(f"{folder} holds neither {SINGLE_FILE} nor {INDEX_FILE}")
        return cls([folder / SINGLE_FILE])

    def _add(self, path: Path) -> None:
        try:
            # The library validates the header against the file's size, but does not tell the offsets.
            with safe_open(path, "pt"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                data_start = file.tell()
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} is missing or damaged: {error}") from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in DTYPES:
                raise InputError(f"{path}: {name} is {entry['dtype']}; quantised checkpoints cannot be tuned")
            self.tensors[name] = TensorInfo(tuple(entry["shape"]), DTYPES[entry["dtype"]])
            self._places[name] = (path, data_start + entry["data_offsets"][0])

    def read_flat(self, name: str, elements: range) -> torch.Tensor:
        """These elements of the flattened tensor. Plain reads, since mapped pages would count as the rank's memory."""
        path, start = self._places[name]
        values = torch.empty(len(elements), dtype=self.tensors[name].dtype)
        with path.open("rb") as file:
            file.seek(start + elements.start * values.itemsize)
            if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise InputError(f"{path} ends inside {name}")
        return values

    def read(self, name: str) -> torch.Tensor:
        shape = self.tensors[name].shape
        return self.read_flat(name, range(math.prod(shape))).view(shape)


Fetch = Callable[[str], torch.Tensor]


def write_tensor_file(path: Path, tensors: Mapping[str, TensorInfo], fetch: Fetch) -> None:
    """Calls `fetch` once per name, in order. safetensors' own writer needs a whole file's tensors in memory."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0
    # Wider types first, so that every tensor is aligned.
    for name, info in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        offsets[name], end = end, end + info.nbytes
        header[name] = {"dtype": codes[info.dtype], "shape": info.shape, "data_offsets": [offsets[name], end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)

    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, info in tensors.items():
            value = fetch(name)
            if tuple(value.shape) != info.shape:
                raise ValueError(f"{name} has the shape {tuple(value.shape)}, not {info.shape}")
            file.seek(8 + len(encoded) + offsets[name])
            file.write(value.to("cpu", info.dtype).contiguous().view(-1).view(torch.uint8).numpy().data)


def write_model_files(folder: Path, tensors: Mapping[str, TensorInfo], fetch: Fetch, max_shard_bytes: int) -> None:
    """One file, or several with an index. Only a tensor that is itself over the limit makes a file exceed it."""
    shards: list[dict[str, TensorInfo]] = [{}]
    size = 0
    for name, info in tensors.items():
        if shards[-1] and size + info.nbytes > max_shard_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = info
        size += info.nbytes

    if len(shards) == 1:
        write_tensor_file(folder / SINGLE_FILE, tensors, fetch)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_tensor_file(folder / file_name, shard, fetch)
        weight_map |= dict.fromkeys(shard, file_name)
    total_size = sum(info.nbytes for info in tensors.values())
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
