"""Writes the tuned model, or its adapters, as a Hugging Face folder."""

from pathlib import Path
from typing import Any

from tunebook import log
from tunebook.sources import Source, exported_config, plan_export
from tunebook.vlm import StockModel, build_without_weights, stock_usage, write_stock_settings
from tunebook.weights import Tuned, add_run_scores, copy_model_files, export_model, export_tuned_weights, save_card

from .config import Config
from .data import page_prompt
from .freeze import freeze


def export(
    tuned: Tuned,
    lora: dict[str, Any] | None,
    stock: StockModel,
    source: Source,
    folder: Path,
    config: Config,
    args: dict[str, Any],
) -> None:
    adapter = None if config.merge else lora

    def side_files(destination: Path) -> None:
        copy_model_files(None if adapter else source.folder, source.processor_folder(config), destination)
        write_stock_settings(destination, stock, exported_config(Config, args), page_prompt(stock))

    if adapter:
        export_tuned_weights(tuned, adapter, folder, args=args, write_side_files=side_files)
    else:  # What the model's class ignores, such as a draft layer, is copied too.
        size = config.max_shard_bytes
        export_model(tuned, source.folder, folder, args=args, write_side_files=side_files, max_shard_bytes=size)


def write_card(folder: Path, source: Source, config: Config) -> None:
    save_card(folder, source, config, task="image-text-to-text", usage=stock_usage)


def run_export(config: Config) -> None:
    source, folder, args = plan_export(config, "merged" if config.merge else "export")
    stock = StockModel(source, config)
    model, lora = build_without_weights(stock.model_config, stock.parts(freeze), Config(), source)  # its own adapters
    export(Tuned.on_disk(model, source), lora, stock, source, folder, config, args)
    write_card(folder, source, config)
    add_run_scores(folder, source, config)
    log.info("exported to %s", folder)
