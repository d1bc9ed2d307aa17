"""Fine-tuning recipes on a thin shared core. `train` runs one, and `load` gives its model for predictions."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunebook.core.cli.api import InputError, RunError, load, train

__all__ = ["InputError", "RunError", "load", "train"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tunebook' has no attribute {name!r}")
    from tunebook.core.cli import api

    return getattr(api, name)
