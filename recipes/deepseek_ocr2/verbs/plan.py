"""The `plan` verb."""

from tunebook.sources import resolve_source
from tunebook.vlm import plan_run

from ..config import Config
from ..data import open_splits
from ..model.parts import PARTS
from ..model.source import load_config, load_processor
from ..model.tiny import write_tiny


def run_plan(config: Config) -> None:
    source = resolve_source(config, write_tiny, weights=False)
    if not config.data_path:
        plan_run(load_config(source.folder), PARTS, config, source)
        return
    processor = load_processor(config, source)
    model_config = load_config(source.folder, processor.image_token_id)
    dataset, held_out, config = open_splits(config, processor)
    plan_run(model_config, PARTS, config, source, (dataset, held_out))
