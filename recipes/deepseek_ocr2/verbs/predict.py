"""The `predict` verb."""

from functools import partial

from tunebook.sources import resolve_source
from tunebook.vlm import predict_pages

from ..config import Config
from ..data import Pages
from ..inputs.pages import FORMAT
from ..model.parts import load_model
from ..model.source import load_processor
from ..model.tiny import write_tiny


def run_predict(config: Config) -> None:
    records, source = FORMAT.open_unlabelled(config), resolve_source(config, write_tiny, weights=not config.server)
    processor = load_processor(config, source)
    dataset = Pages(records, processor, config, training=False)
    load = partial(load_model, config, source, processor, training=False, data=(None, dataset))
    predict_pages(FORMAT, load, dataset, source, config)
