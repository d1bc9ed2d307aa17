"""Follows the storages that a traced step allocates and frees."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# What these files allocate are gathered or cast weights, and gradients on their way to fp32. All else is an activation.
BUFFER_MAKERS = ("_fsdp_collectives.py", "_fsdp_param.py", "masters.py")
FRAMES_SEARCHED = 12


class LiveMemory:
    """`now` and `peak` have the bytes of `activations` and of `buffers`."""

    def __init__(self) -> None:
        self.now: Counter[str] = Counter()
        self.peak: Counter[str] = Counter()
        self._storages: dict[int, tuple[str, int]] = {}

    def start_from_here(self) -> None:
        """What exists by now does not count."""
        self._storages = {key: (kind, 0) for key, (kind, _) in self._storages.items()}
        self.now, self.peak = Counter(), Counter()

    def add(self, kind: str, size: int) -> None:
        self.now[kind] += size
        if size > 0 and self.now.total() > self.peak.total():
            self.peak = self.now.copy()

    def note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._storages:
            self._storages[id(storage)] = "buffers" if _is_making_a_buffer() else "activations", 0
            self._resize(id(storage), storage.nbytes())
            weakref.finalize(storage, self._free, id(storage))

    def _resize(self, key: int, size: int) -> None:
        kind, before = self._storages[key]
        self._storages[key] = kind, size
        self.add(kind, size - before)

    def _free(self, key: int) -> None:
        self._resize(key, 0)
        del self._storages[key]

    @contextmanager
    def following_resizes(self) -> Iterator[None]:
        """FSDP2 frees a gathered weight by resizing its storage, which no dispatch mode sees."""
        plain = torch.UntypedStorage.resize_

        def resize(storage: Any, size: int) -> Any:
            if id(storage) in self._storages:
                self._resize(id(storage), size)
            return plain(storage, size)

        torch.UntypedStorage.resize_ = resize  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del torch.UntypedStorage.resize_


def _is_making_a_buffer() -> bool:
    frame: Any = sys._getframe(2)
    for _ in range(FRAMES_SEARCHED):
        if frame is None or frame.f_code.co_filename.endswith(BUFFER_MAKERS):
            break
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.endswith(BUFFER_MAKERS)
