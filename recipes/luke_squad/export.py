"""Writes the model in transformers' format, whatever it was loaded from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook import log, save_model
from tunebook.sources import plan_export
from tunebook.weights import add_run_scores

from .config import Config
from .model.loading import Loaded, load_model
from .model.pretrained import Pretrained, describe_pretrained
from .verbs.card import write_card


def export(loaded: Loaded, pretrained: Pretrained, folder: Path, config: Config, args: dict[str, Any]) -> None:
    loaded.model.config.dtype = "float32"
    save_model(loaded.model, folder, processor=pretrained, args=args, max_shard_bytes=config.max_shard_bytes)


def run_export(config: Config) -> None:
    source, folder, args = plan_export(config, "export")
    pretrained = describe_pretrained(config, source)
    export(
        load_model(replace(config, device="cpu"), source, pretrained, training=False), pretrained, folder, config, args
    )
    write_card(folder, source, config)
    add_run_scores(folder, source, config)
    log.info("exported to %s", folder)
