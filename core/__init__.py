"""What the recipes share: errors, the console, files, seeds and settings, and the layers above them.

It also offers the five things that the core exists for: `resolve_device`, `resolve_dtype`, `initialise_parameters`,
`patch_conv3d` and `save_model`. Those load on first use, so that --help does not wait for torch.
"""

from typing import TYPE_CHECKING

from tunebook.core.console import USERS_TEXT, format_table, log, printable, track, without_controls, without_secrets
from tunebook.core.errors import BadRow, Incomplete, InputError, RunError, first_few
from tunebook.core.files import (
    cached_folder,
    digest,
    new_file,
    read_json,
    require_inside,
    write_json,
    write_json_lines,
    write_text,
)
from tunebook.core.language_settings import LanguageConfig, PreferenceSettings, SamplingSettings
from tunebook.core.lazy import on_first_use
from tunebook.core.settings import RunConfig, UsedBy
from tunebook.core.signals import handling_stop_signals

if TYPE_CHECKING:
    from tunebook.core.hardware.device import resolve_device
    from tunebook.core.hardware.dtype import resolve_dtype
    from tunebook.core.model.conv3d import patch_conv3d
    from tunebook.core.model.init import initialise_parameters
    from tunebook.core.seeds import seeded
    from tunebook.core.weights.export import save_model

__all__ = [
    "format_table", "log", "track", "BadRow", "InputError", "RunError", "first_few", "cached_folder", "digest",
    "read_json", "write_json", "write_json_lines", "LanguageConfig", "RunConfig", "UsedBy", "resolve_device",
    "resolve_dtype", "initialise_parameters", "patch_conv3d", "save_model", "seeded", "without_secrets",
    "handling_stop_signals", "SamplingSettings", "printable", "Incomplete", "write_text", "PreferenceSettings",
    "USERS_TEXT", "without_controls", "new_file", "require_inside",
]  # fmt: skip
__getattr__ = on_first_use(
    __name__,
    resolve_device="hardware.device",
    resolve_dtype="hardware.dtype",
    initialise_parameters="model.init",
    patch_conv3d="model.conv3d",
    save_model="weights.export",
    seeded="seeds",
)
