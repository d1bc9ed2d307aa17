"""The `check` verb."""

from functools import partial

from tunebook.sources import resolve_source
from tunebook.vlm import check_pages

from ..config import Config
from ..data import Pages, open_splits
from ..inputs.pages import FORMAT
from ..model.source import load_processor
from ..model.tiny import write_tiny


def run_check(config: Config) -> None:
    processor = load_processor(config, resolve_source(config, write_tiny, weights=False))
    splits = partial(open_splits, processor=processor)
    check_pages(FORMAT, config, splits, lambda records, config: Pages(records, processor, config, training=False))
