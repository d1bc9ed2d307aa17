"""Fine-tuning recipes on a thin shared core. `train` runs one, and `load` gives its model for predictions.

The other names are for recipes. Each loads on first use, so that --help does not wait for torch.
"""

from typing import TYPE_CHECKING

from tunebook.core.lazy import on_first_use

if TYPE_CHECKING:
    from tunebook.cache import cached_folder
    from tunebook.cli.api import diff, evaluate, export, load, train
    from tunebook.console import USERS_TEXT, format_table, printable, track, without_controls, without_secrets
    from tunebook.core.conv3d import patch_conv3d
    from tunebook.core.device import resolve_device
    from tunebook.core.dtype import resolve_dtype
    from tunebook.core.errors import BadRow, Incomplete, InputError, RunError, first_few, log
    from tunebook.core.files import (
        digest,
        new_file,
        read_json,
        require_inside,
        write_json,
        write_json_lines,
        write_text,
    )
    from tunebook.core.init import initialise_parameters
    from tunebook.core.seeds import seeded
    from tunebook.settings.common import ImageSettings, RunConfig
    from tunebook.settings.extraction import ExtractionConfig
    from tunebook.settings.language import LanguageConfig, PreferenceConfig, PreferenceSettings, SamplingSettings
    from tunebook.settings.marks import COMMON, FROM_DATA, Affects, UsedBy
    from tunebook.settings.pages import PageConfig, StockConfig
    from tunebook.settings.rewards import RewardConfig
    from tunebook.signals import handling_stop_signals, wait_passing_signals
    from tunebook.weights.export import save_model

__all__ = [
    "train", "load", "evaluate", "export", "diff",
    "format_table", "log", "track", "BadRow", "InputError", "RunError", "first_few", "cached_folder",
    "digest", "read_json", "write_json", "write_json_lines", "LanguageConfig", "RunConfig", "UsedBy", "resolve_device",
    "resolve_dtype", "initialise_parameters", "patch_conv3d", "save_model", "seeded", "without_secrets", "Affects",
    "handling_stop_signals", "SamplingSettings", "printable", "Incomplete", "write_text", "PreferenceSettings",
    "USERS_TEXT", "without_controls", "new_file", "PreferenceConfig", "COMMON", "require_inside", "FROM_DATA",
    "ImageSettings", "PageConfig", "StockConfig", "RewardConfig", "ExtractionConfig", "wait_passing_signals",
]  # fmt: skip
__getattr__ = on_first_use(__name__)
