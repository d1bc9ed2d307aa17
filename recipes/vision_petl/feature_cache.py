"""The outputs of a frozen backbone, kept on disk."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from tunebook.core.console import log
from tunebook.core.files import cache_folder, digest

VERSION = 1


class FeatureCache:
    """One file per input, under a folder for each combination of weights and preprocessing.

    `key` must cover all that the features depend on besides the input; entries are named by the input's content.
    """

    def __init__(self, key: Sequence[object]) -> None:
        self._root = cache_folder() / "features"
        self._folder = self._root / digest(VERSION, *key)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._folder.touch()

    def _path(self, content: str) -> Path:
        return self._folder / content[:2] / f"{content}.safetensors"

    def __contains__(self, content: str) -> bool:
        return self._path(content).is_file()

    def get(self, content: str) -> torch.Tensor | None:
        try:
            return load(self._path(content).read_bytes())["features"]
        except (FileNotFoundError, SafetensorError):
            return None

    def put(self, content: str, features: torch.Tensor) -> None:
        path = self._path(content)
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
        partial.write_bytes(save({"features": features.detach().cpu().contiguous()}))
        partial.replace(path)

    def make_room(self, needed_bytes: int, limit_bytes: int) -> bool:
        """Evicts other folders, least recently opened first. False if this one would exceed the limit on its own."""
        sizes = {folder: _size(folder) for folder in self._root.iterdir()}
        if sizes[self._folder] + needed_bytes > limit_bytes:
            return False
        for folder in sorted(sizes.keys() - {self._folder}, key=lambda folder: folder.stat().st_mtime):
            if sum(sizes.values()) + needed_bytes <= limit_bytes:
                break
            log.info("removing the cached features in %s to stay under the size limit", folder)
            shutil.rmtree(folder, ignore_errors=True)
            del sizes[folder]
        return True


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*/*.safetensors"))
