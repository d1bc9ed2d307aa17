"""Writes the tuned model, or its adapters, as a Hugging Face folder."""

from functools import partial
from pathlib import Path
from typing import Any

from tunebook.core.console import log
from tunebook.core.weights.export import Tuned, export_model, export_tuned_weights
from tunebook.core.weights.export_verb import plan_export
from tunebook.core.weights.side_files import copy_model_files
from tunebook.core.weights.source import Source, processor_folder

from .config import Config
from .model import build_model


def export(
    tuned: Tuned, lora: dict[str, Any] | None, source: Source, folder: Path, config: Config, args: dict[str, Any]
) -> None:
    if lora and not config.merge:
        export_tuned_weights(tuned, lora, folder, args=args)
        return
    side_files = partial(copy_model_files, source.folder, processor_folder(config, source))
    export_model(
        tuned, source.folder, folder, args=args, write_side_files=side_files, max_shard_bytes=config.max_shard_bytes
    )


def run_export(config: Config) -> None:
    source, folder, args = plan_export(config, "merged" if config.merge else "export")
    model, lora = build_model(config, source)
    export(Tuned.on_disk(model, source), lora, source, folder, config, args)
    log.info("exported to %s", folder)
