"""Writes the tuned model, or its adapters, as a Hugging Face folder."""

from pathlib import Path
from typing import Any

from tunebook import log
from tunebook.sources import Source, exported_config, plan_export
from tunebook.weights import Tuned, add_run_scores, copy_model_files, export_model, export_tuned_weights

from .config import Config
from .data import load_processor
from .model.parts import build_model
from .model.serving import write_run_settings
from .verbs.card import write_card


def export(
    tuned: Tuned, lora: dict[str, Any] | None, source: Source, folder: Path, config: Config, args: dict[str, Any]
) -> None:
    is_adapter, processor = lora and not config.merge, load_processor(config, source)

    def side_files(destination: Path) -> None:
        copy_model_files(None if is_adapter else source.folder, source.processor_folder(config), destination)
        write_run_settings(destination, processor, exported_config(Config, args))

    if lora and is_adapter:
        export_tuned_weights(tuned, lora, folder, args=args, write_side_files=side_files)
    else:
        size = config.max_shard_bytes
        export_model(tuned, source.folder, folder, args=args, write_side_files=side_files, max_shard_bytes=size)


def run_export(config: Config) -> None:
    source, folder, args = plan_export(config, "merged" if config.merge else "export")
    model, lora = build_model(Config(), source)  # with the source's adapters only
    export(Tuned.on_disk(model, source), lora, source, folder, config, args)
    write_card(folder, source, config)
    add_run_scores(folder, source, config)
    log.info("exported to %s", folder)
