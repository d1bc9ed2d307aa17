"""Where a model, a run or a data set is, what a run folder holds, and fetching. Nothing here imports torch."""

from tunebook.sources.export_target import plan_export
from tunebook.sources.models import Source, find_run_folder, find_source, read_config, resolve_source
from tunebook.sources.stored_settings import exported_config, with_rows_settings

__all__ = [
    "plan_export", "Source", "find_run_folder", "find_source", "read_config", "resolve_source", "exported_config",
    "with_rows_settings",
]  # fmt: skip
