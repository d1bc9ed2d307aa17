"""Sharded safetensors, read a slice at a time and written a tensor at a time."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open

from tunebook.core.errors import InputError, first_few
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
            if outside := sorted(name for name in names if Path(name).is_absolute() or ".." in Path(name).parts):
                raise InputError(f"{folder / INDEX_FILE} names {first_few(outside)}, which is not in that folder")
            return cls([folder / name for name in sorted(names)])
        if not (folder / SINGLE_FILE).is_file():
            if pickled := sorted(path.name for path in folder.glob("pytorch_model*.bin")):
                raise InputError(
                    f"{folder} has its weights in {first_few(pickled, 1)}, and this recipe needs safetensors. "
                    "Load the model in transformers, and save it again with `save_pretrained`"
                )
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


def write_tensor_files(
    folder: Path, files: Mapping[str, Mapping[str, TensorInfo]], order: Iterable[str], fetch: Fetch
) -> None:
    """Calls `fetch` once per name, in `order`. safetensors' own writer needs a whole file's tensors in memory."""
    homes = {name: file_name for file_name, tensors in files.items() for name in tensors}
    starts = {file_name: _write_header(folder / file_name, tensors) for file_name, tensors in files.items()}
    for file_name, names in groupby(order, key=homes.__getitem__):
        with (folder / file_name).open("r+b") as file:
            for name in names:
                value, info = fetch(name), files[file_name][name]
                if tuple(value.shape) != info.shape:
                    raise ValueError(f"{name} has the shape {tuple(value.shape)}, not {info.shape}")
                file.seek(starts[file_name][name])
                file.write(value.to("cpu", info.dtype).contiguous().view(-1).view(torch.uint8).numpy().data)


def _write_header(path: Path, tensors: Mapping[str, TensorInfo]) -> dict[str, int]:
    """Returns where in the file each tensor starts."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0
    # Wider types first, so that every tensor is aligned.
    for name, info in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        offsets[name], end = end, end + info.nbytes
        header[name] = {"dtype": codes[info.dtype], "shape": info.shape, "data_offsets": [offsets[name], end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    size = path.write_bytes(len(encoded).to_bytes(8, "little") + encoded)
    return {name: size + offset for name, offset in offsets.items()}


def write_model_files(folder: Path, tensors: Mapping[str, TensorInfo], fetch: Fetch, max_shard_bytes: int) -> None:
    """One file, or several with an index. Only a tensor that is itself over the limit makes a file exceed it."""
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda info: info.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_bytes,
    )
    files = {file: {name: tensors[name] for name in names} for file, names in split.filename_to_tensors.items()}
    # Not file by file: the splitter moves large tensors forward, and the other ranks gather in the given order.
    write_tensor_files(folder, files, tensors, fetch)
    if split.is_sharded:
        write_json(folder / INDEX_FILE, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})
