"""Writes the model in transformers' format, whatever it was loaded from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook import InputError, digest, log, save_model
from tunebook.sources import plan_export
from tunebook.weights import add_run_scores

from .config import Config
from .model.abstention import refuse_unused_threshold, with_abstention
from .model.candidates import IDENTITY_KEY
from .model.loading import Loaded, load_model
from .model.pretrained import Pretrained, describe_pretrained
from .verbs.card import write_card

STORED = ("squad_version", "no_answer_threshold", "max_answer_length")


def export(loaded: Loaded, pretrained: Pretrained, folder: Path, config: Config, args: dict[str, Any]) -> None:
    loaded.model.config.dtype = "float32"
    save_model(loaded.model, folder, processor=pretrained, args=args, max_shard_bytes=config.max_shard_bytes)


def run_export(config: Config) -> None:
    source, folder, args = plan_export(config, "export")
    pretrained = describe_pretrained(config, source)
    refuse_unused_threshold(config, source)
    changed = _changed(config, args)
    if args.get("identity", {}).get(IDENTITY_KEY) not in (None, digest(pretrained.candidates)):
        changed.append("mention_candidates")
    if changed and folder.name == "export" and (folder.parent / "metrics.jsonl").is_file():
        raise InputError(
            f"{folder} keeps the settings with which its run was scored. "
            f"For another --{changed[0].replace('_', '-')}, name a new folder with --save"
        )
    config = replace(config, device="cpu")
    loaded = load_model(config, source, pretrained, training=True)  # It may be a base that is still to be trained.
    config = with_abstention(config, source, pretrained, loaded)
    if not loaded.has_head:
        del loaded.model.qa_outputs  # A random one would pass for trained.
    settings = args["settings"] | config.values(_changed(config, args))
    export(loaded, pretrained, folder, config, args | {"settings": settings})
    write_card(folder, source, config)
    if not changed:
        add_run_scores(folder, source, config)
    log.info("exported to %s", folder)


def _changed(config: Config, args: dict[str, Any]) -> list[str]:
    return [name for name in STORED if getattr(config, name) != args["settings"].get(name, getattr(Config, name))]
