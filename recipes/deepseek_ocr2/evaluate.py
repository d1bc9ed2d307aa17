"""Reads pages by generation and scores the result, and the `eval` and `predict` verbs."""

from transformers import NoRepeatNGramLogitsProcessor

from tunebook.core.console import log
from tunebook.core.data.batches import evaluation_batches, gather_by_index
from tunebook.core.data.records import Records
from tunebook.core.errors import InputError
from tunebook.core.language.generate import generate
from tunebook.core.language.samples import with_stand_in
from tunebook.core.training.evaluation import Evaluation, evaluating, make_output_folder
from tunebook.core.weights.source import resolve_source

from .config import Config
from .data import Pages
from .model import Loaded, load_model
from .pages import Page, open_pages, open_pictures
from .scoring import Normalisation, compare, loops, summarise
from .source import load_processor
from .tiny import write_tiny


def evaluate(loaded: Loaded, dataset: Pages, config: Config, *, scored: bool = True) -> Evaluation:
    """Every rank must call this."""
    normalise = Normalisation(config.unicode_form, config.fold_case, config.fold_whitespace)
    ban = NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size) if config.no_repeat_ngram_size else None
    rows = {}
    with evaluating(loaded.model, loaded.dtype):
        for micro_batch in evaluation_batches(dataset, config):
            outputs = generate(
                loaded.model,
                with_stand_in(micro_batch, dataset.stand_in),
                loaded.dtype,
                stop_tokens=[dataset.stop_token],
                max_new_tokens=config.max_new_tokens,
                score_filter=ban,
            )
            for sample, output in zip(micro_batch.samples, outputs, strict=False):
                prediction, reference = dataset.encoder.decode(output.tokens), dataset.records[sample.index].text
                rows[sample.index] = {
                    "id": dataset.id(sample.index),
                    "prediction": prediction,
                    "reference": reference,
                    "loops": loops(prediction, reference or ""),
                    "reached_cap": not output.stopped,
                    **(compare(prediction, reference or "", normalise) if scored else {}),
                }

    predictions = gather_by_index(rows)
    if capped := sum(row["reached_cap"] for row in predictions):
        log.warning("%d output(s) were cut at --max-new-tokens %d", capped, config.max_new_tokens)
    if not scored:
        return Evaluation({}, predictions)
    log.info("scored with %s", normalise)
    return Evaluation(summarise(predictions), predictions, {"normalisation.json": vars(normalise)})


def run_eval(config: Config) -> None:
    _read(config, open_pages(config.path("eval_data_path"), config), scored=True)


def run_predict(config: Config) -> None:
    if bool(config.images) == bool(config.data_path):
        raise InputError("predict takes either --images or --data-path")
    if config.images:
        _read(config, open_pictures(config.images, config, needs_text=False), scored=False)
    else:
        _read(config, open_pages(config.path("data_path"), config, needs_text=False), scored=False)


def _read(config: Config, records: Records[Page], *, scored: bool) -> None:
    source = resolve_source(config, write_tiny)
    processor = load_processor(config, source)
    dataset = Pages(records, processor, config, training=False)
    folder = make_output_folder(config.path("save"))
    evaluation = evaluate(load_model(config, source, processor, training=False), dataset, config, scored=scored)
    evaluation.write(folder)
    evaluation.announce(folder)
