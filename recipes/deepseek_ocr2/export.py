"""Writes the tuned model in the layout that it came in or in transformers' own, or its adapters alone."""

from pathlib import Path
from typing import Any

from tunebook import InputError, log
from tunebook.sources import Source, exported_config, plan_export
from tunebook.weights import Tuned, add_run_scores, copy_model_files, export_model, export_tuned_weights, native_layout

from .config import Config
from .model.parts import build_model
from .model.serving import write_run_settings
from .model.source import is_published, load_config, load_processor
from .verbs.card import write_card


def export(
    tuned: Tuned, lora: dict[str, Any] | None, source: Source, folder: Path, config: Config, args: dict[str, Any]
) -> None:
    is_adapter, processor = lora and not config.merge, load_processor(config, source)
    converts = not is_adapter and config.export_format == "transformers" and is_published(source.folder)

    def write_side_files(destination: Path) -> None:
        if converts:
            _write_converted_files(source, processor, destination)
        else:
            copy_model_files(None if is_adapter else source.folder, source.processor_folder(config), destination)
        write_run_settings(destination, processor, exported_config(Config, args))

    if lora and is_adapter:
        export_tuned_weights(tuned, lora, folder, args=args, write_side_files=write_side_files)
        return
    export_model(
        tuned,
        source.folder,
        folder,
        args=args,
        write_side_files=write_side_files,
        layout=native_layout(tuned.model) if converts else None,
        max_shard_bytes=config.max_shard_bytes,
    )


def _write_converted_files(source: Source, processor: Any, destination: Path) -> None:
    model_config = load_config(source.folder, processor.image_token_id)
    model_config.architectures = ["DeepseekOcr2ForConditionalGeneration"]
    model_config.save_pretrained(destination)
    processor.save_pretrained(destination)


def run_export(config: Config) -> None:
    name = "merged" if config.merge else "export"
    source, folder, args = plan_export(config, name if config.export_format == "same" else f"{name}-transformers")
    # With the source's adapters only.
    model, lora = build_model(Config(), source, load_processor(config, source).image_token_id)
    if lora and not config.merge and config.export_format != "same":
        raise InputError("adapters have one format; add --merge to write a whole model in transformers' format")
    export(Tuned.on_disk(model, source), lora, source, folder, config, args)
    write_card(folder, source, config)
    add_run_scores(folder, source, config)
    log.info("exported to %s", folder)
