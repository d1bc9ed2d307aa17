"""The rows that a run and those before it have trained on and held out, as keys of their content."""

import io
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tunebook.core.errors import InputError
from tunebook.core.files import new_file


@dataclass(frozen=True)
class SeenRows:
    """Each is a sorted array of the keys of inputs, images and passages."""

    trained: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # and never trained on

    def __or__(self, other: "SeenRows") -> "SeenRows":
        trained = np.union1d(self.trained, other.trained)
        return SeenRows(trained, np.setdiff1d(np.union1d(self.held_out, other.held_out), trained, assume_unique=True))

    @classmethod
    def read(cls, path: Path) -> "SeenRows":
        try:
            with np.load(path, allow_pickle=False) as stored:
                return cls(*(stored[name].astype(np.int64).ravel() for name in ("trained", "held_out")))
        except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile):
            raise InputError(f"{path} is damaged. Delete it, and its run's data is opened again in its place") from None

    def write(self, path: Path) -> None:
        np.savez(content := io.BytesIO(), trained=self.trained, held_out=self.held_out)
        with new_file(path) as hidden:
            hidden.write_bytes(content.getvalue())
