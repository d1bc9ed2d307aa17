"""The five jobs that every recipe needs. They work alone, in any training script; see README.md."""

from typing import TYPE_CHECKING

from tunebook.core.lazy import on_first_use

if TYPE_CHECKING:
    from tunebook.core.checkpoint import save_model
    from tunebook.core.conv3d import patch_conv3d
    from tunebook.core.device import resolve_device
    from tunebook.core.dtype import resolve_dtype
    from tunebook.core.init import initialise_parameters

__all__ = ["resolve_device", "resolve_dtype", "initialise_parameters", "patch_conv3d", "save_model"]
__getattr__ = on_first_use(__name__)
