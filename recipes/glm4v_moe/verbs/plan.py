"""The `plan` verb."""

from tunebook.sources import resolve_source
from tunebook.vlm import plan_run

from ..config import Config
from ..data import open_splits
from ..model.parts import PARTS, load_config
from ..model.tiny import tiny_writer


def run_plan(config: Config) -> None:
    source = resolve_source(config, tiny_writer(config), weights=False)
    data = open_splits(config, source) if config.data_path else (None, None)
    plan_run(load_config(source), PARTS, config, source, data)
