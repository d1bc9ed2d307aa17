"""Reads pages and scores the result, and the `eval` verb."""

from functools import partial

from tunebook.data import open_evaluation
from tunebook.sources import resolve_source
from tunebook.vlm import Served, evaluate_pages, with_room_for_answers

from .config import Config
from .data import Pages
from .inputs.pages import FORMAT
from .model.parts import load_model
from .model.source import load_processor
from .model.tiny import write_tiny

evaluate = partial(evaluate_pages, FORMAT)


def run_eval(config: Config) -> None:
    records = open_evaluation(config, FORMAT.reader(config))
    source = resolve_source(config, write_tiny, weights=not config.server)
    processor = load_processor(config, source)
    dataset = Pages(records, processor, config, training=False)
    config, folder = with_room_for_answers(config, dataset), config.output_folder()
    FORMAT.judge(records, config).rehearse(training=False)
    load = partial(load_model, config, source, processor, training=False, data=(None, dataset))
    evaluation = evaluate(Served(config) if config.server else load(), dataset, config)
    evaluation.write(folder, config)
    evaluation.announce(folder)
