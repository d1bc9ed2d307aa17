"""The verbs that generate: `eval`, `predict`, `review` and `pairs`."""

from collections.abc import Callable
from functools import partial

from tunebook import InputError
from tunebook.data import open_evaluation
from tunebook.documents import Normalisation, loops
from tunebook.scorers import mismatch
from tunebook.sources import Source
from tunebook.vlm import (
    Exchange,
    Exchanges,
    Loaded,
    Miner,
    Output,
    PageFormat,
    PageReader,
    Served,
    StockModel,
    evaluate_pages,
    exchange_pair,
    generate,
    mine_pairs,
    predict_pages,
    prepare,
    review_pages,
    with_room_for_answers,
)

from .config import Config
from .data import format_of, open_model
from .freeze import freeze


def load_model(stock: StockModel, source: Source, config: Config, dataset: Exchanges | None = None) -> Loaded:
    return prepare(stock.model_config, stock.parts(freeze), config, source, training=False, data=(None, dataset))


def run_eval(config: Config) -> None:
    stock, source = open_model(config, weights=not config.server)
    form = format_of(stock)
    dataset = Exchanges(open_evaluation(config, form.reader(config)), stock, config, training=False)
    config, folder = with_room_for_answers(config, dataset), config.output_folder()
    form.judge(dataset.records, config).rehearse(training=False)
    model = Served(config) if config.server else load_model(stock, source, config, dataset)
    evaluation = evaluate_pages(form, model, dataset, config)
    evaluation.write(folder, config)
    evaluation.announce(folder)


def run_predict(config: Config, verb: Callable[..., None] = predict_pages) -> None:
    stock, source = open_model(config, weights=not config.server)
    form = format_of(stock)
    dataset = Exchanges(form.open_unlabelled(config), stock, config, training=False)
    verb(form, partial(load_model, stock, source, config, dataset), dataset, source, config)


def run_review(config: Config) -> None:
    run_predict(config, review_pages)


def badness(exchange: Exchange, output: Output, *, form: PageFormat, normalise: Normalisation) -> float:
    """The measure for `pairs`: how far it is from the reference, from 0 to 1, and 1 more for a loop."""
    text, reference = (normalise(form.without_markup(each)) for each in (output.text, exchange.text or ""))
    is_right_so_far = not output.stopped and reference.startswith(text)
    return 0.0 if is_right_so_far else mismatch(text, reference) + loops(output.text, exchange.text or "")


def run_pairs(config: Config) -> None:
    if config.images:
        raise InputError("pairs needs answers to compare with, so it takes --data-path and not --images")
    stock, source = open_model(config)
    form, template = format_of(stock), stock.template
    normalise = Normalisation(config.unicode_form, config.fold_case, config.fold_whitespace)
    miner = Miner(
        reader=form.reader(config),
        make_dataset=partial(Exchanges, model=stock, config=config, training=False),
        load_model=partial(load_model, stock, source, config),
        generate=partial(
            generate, stop_tokens=template.stop_tokens, watch=PageReader(template.answer, config).is_stuck
        ),
        decode=template.answer,
        badness=partial(badness, form=form, normalise=normalise),
        as_pair=partial(exchange_pair, config=config),
        judge=partial(form.judge, config=config),
    )
    mine_pairs(miner, config, source)
