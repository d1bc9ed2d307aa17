"""The `plan` verb."""

from tunebook.sources import resolve_source
from tunebook.vlm import plan_run

from ..config import Config
from ..data import open_splits
from ..model.parts import PARTS, load_config
from ..model.tiny import tiny_writer


def run_plan(config: Config) -> None:
    source = resolve_source(config, tiny_writer(config), weights=False)
    dataset, held_out, config = open_splits(config, source) if config.data_path else (None, None, config)
    plan_run(load_config(source), PARTS, config, source, (dataset, held_out))
