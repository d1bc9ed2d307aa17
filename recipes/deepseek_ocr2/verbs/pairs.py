"""The `pairs` verb."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tunebook import InputError, log
from tunebook.data import Media, Row, find_media, media_digest
from tunebook.documents import Normalisation, loop_ends, loops
from tunebook.scorers import mismatch
from tunebook.sources import resolve_source
from tunebook.vlm import Miner, Output, Page, PageReader, generate, mine_pairs

from ..config import Config
from ..data import Pages, make_encoder
from ..inputs.pages import FORMAT
from ..model.parts import load_model
from ..model.source import load_processor
from ..model.tiny import write_tiny


def badness(page: Page, output: Output, *, normalise: Normalisation) -> float:
    """The measure: how far it is from the reference, from 0 to 1, and 1 more for a loop."""
    text, reference = normalise(output.text), normalise(page.text or "")
    if not output.stopped and reference.startswith(text):  # What the length cap kept it from writing is no mistake.
        return 0.0
    return mismatch(text, reference) + loops(output.text, page.text or "")


def as_pair(
    page: Page, output: Output, name: Callable[[Media], Any], *, dpi: float, white_level: int | None = None
) -> Row:
    """A loop is cut where it has become one. Its further repeats would outweigh the tokens that led into it."""
    end = min(loop_ends(output.text, page.text or ""), default=None)
    images, document = page.images, page.document
    if page.cut:  # The line becomes an image of its own, which still belongs to its page.
        images = [find_media(image, Path()) for image in page.load_images(dpi, white_level)]
        document = document or media_digest(page.images[0])
    row = {"images": [*map(name, images)], "prompt": page.prompt, "text": page.text, "rejected": output.text[:end]}
    return row | {"rejected_is_cut": end is not None or not output.stopped} | ({"doc_id": document} if document else {})


def run_pairs(config: Config) -> None:
    if config.images:
        raise InputError("pairs needs texts to compare with, so it takes --data-path and not --images")
    if config.no_repeat_ngram_size:
        log.warning("`pairs` lets loops happen, so it does not use --no-repeat-ngram-size")
    source = resolve_source(config, write_tiny)
    processor = load_processor(config, source)
    encoder = make_encoder(processor)
    normalise = Normalisation(config.unicode_form, config.fold_case, config.fold_whitespace)
    watch = PageReader(encoder.decode, config).is_stuck
    miner = Miner(
        reader=FORMAT.reader(config),
        make_dataset=partial(Pages, processor=processor, config=config, training=False),
        load_model=lambda dataset: load_model(config, source, processor, training=False, data=(None, dataset)),
        generate=partial(generate, stop_tokens=[processor.tokenizer.eos_token_id], watch=watch),
        decode=encoder.decode,
        badness=partial(badness, normalise=normalise),
        as_pair=partial(as_pair, dpi=config.dpi, white_level=config.white_level),
        judge=partial(FORMAT.judge, config=config),
    )
    mine_pairs(miner, config, source)
