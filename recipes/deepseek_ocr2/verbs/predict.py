"""The `predict` and `review` verbs."""

from collections.abc import Callable
from functools import partial

from tunebook.sources import resolve_source
from tunebook.vlm import predict_pages, review_pages

from ..config import Config
from ..data import Pages
from ..inputs.pages import FORMAT
from ..model.parts import load_model
from ..model.source import load_processor
from ..model.tiny import write_tiny


def run_predict(config: Config, verb: Callable[..., None] = predict_pages) -> None:
    records, source = FORMAT.open_unlabelled(config), resolve_source(config, write_tiny, weights=not config.server)
    processor = load_processor(config, source)
    dataset = Pages(records, processor, config, training=False)
    load = partial(load_model, config, source, processor, training=False, data=(None, dataset))
    verb(FORMAT, load, dataset, source, config)


def run_review(config: Config) -> None:
    run_predict(config, review_pages)
