"""Reads a distributed checkpoint's `.metadata`. It is a pickle, which could name any function to call."""

import pickle
from pathlib import Path, PurePosixPath
from typing import IO, Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

from tunebook.core.errors import InputError

INDEX_FILE = ".metadata"
ADMITTED = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    },
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":  # torch notes where it saved.
            return PurePosixPath
        if name not in ADMITTED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def read_index(file: IO[bytes], path: Path) -> Metadata:
    try:
        if not isinstance(index := _Unpickler(file).load(), Metadata):
            raise pickle.UnpicklingError(f"it holds a {type(index).__name__}")
    except Exception as error:  # Unpickling raises anything.
        raise InputError(f"{path} is not the index of a torch checkpoint ({error}). Nothing in it was run") from None
    return index
