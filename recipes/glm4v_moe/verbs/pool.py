"""The `review` verb, and `predict` under a schema."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tunebook import InputError
from tunebook.data import Selection
from tunebook.extraction import Pool, predict_fields, review_pool
from tunebook.sources import Source, resolve_source
from tunebook.vlm import Conversation, Generated, Served, TextSample, generate, generate_rows, grammar_for

from ..config import Config
from ..data import Conversations, load_processor
from ..evaluate import describe, describe_reply
from ..inputs.reader import make_reader, open_pages, open_questions
from ..model.parts import load_model
from ..model.tiny import tiny_writer


def run_review(config: Config) -> None:
    if config.data_path or not (config.images and (config.question or config.fields_schema)):
        raise InputError("review takes --images, and the --question to ask of each unless the run has a schema")
    review_pool(*_pool(open_pages(config), config), config)


def run_predict(config: Config) -> None:
    predict_fields(*_pool(open_questions(config), config), config, config.images)


def _pool(records: Selection[Conversation], config: Config) -> tuple[Pool, Source]:
    config = replace(config, on_bad_row="skip") if config.images else config
    source = resolve_source(config, tiny_writer(config), weights=not config.server)
    dataset = Conversations(records, load_processor(config, source), config, training=False)

    def row_of(sample: TextSample, outputs: list[Generated]) -> dict[str, Any]:
        return describe(dataset, config, sample, outputs[0]) | {"confidence": outputs[0].confidence}

    def answer(indices: list[int]) -> Iterator[dict[int, dict[str, Any]]]:
        if config.server:
            replies = Served(config, with_confidence=True).replies(dataset, indices)
            return ({index: describe_reply(dataset, config, index, reply)} for index, [reply] in replies)
        loaded = load_model(config, source, training=False, data=(None, dataset))
        limits: dict[str, Any] = {"stop_tokens": dataset.stop_tokens, "max_new_tokens": config.max_new_tokens}
        generator = partial(generate, sampling=config, grammar=grammar_for(dataset, config), **limits)
        return generate_rows(loaded, dataset, indices, config, generator, row_of)

    pool = Pool(
        records=records,
        identify=lambda index: (repr(replace(records[index], media=[])), dataset.identify(index)[1]),
        answer=answer,
        reader=make_reader(config),
        target="answer",
        more_fields={"question": config.question or config.prompt}
        | ({"system": config.system} if config.system else {}),
    )
    return pool, source
