"""The `review` verb: the unlabelled pages that the model doubts most are put up for a person to correct."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.core.errors import InputError, log
from tunebook.core.files import json_line
from tunebook.data.earlier_runs import rows_held_out_before, seen_rows
from tunebook.data.formats.pdf_tiff import DocumentPage
from tunebook.data.media import Media, file_of, media_digest
from tunebook.data.near_duplicates import find_groups
from tunebook.data.opening import open_evaluation
from tunebook.data.reader import Reader
from tunebook.data.rows import Row
from tunebook.data.survey import LABELLED_BY, MODEL, content_key
from tunebook.extraction.confidence import least_confidence
from tunebook.extraction.pool import Pool, keeping
from tunebook.extraction.review_page import Candidate, review_page
from tunebook.hardware import ranks
from tunebook.results import ACCEPTED_FILE, REVIEW_FILE, require_free, write_results
from tunebook.settings.extraction import ExtractionConfig
from tunebook.sources.models import Source
from tunebook.sources.run_files import is_run

MOST_PAGES = 1000  # The file holds their images.


def review_pool(pool: Pool, source: Source, config: ExtractionConfig) -> None:
    """Each record has one image. Every rank must call this."""
    if config.count > MOST_PAGES:
        raise InputError(f"--count takes at most {MOST_PAGES}, since the page holds every image")
    folder = config.output_folder()
    ranks.on_main(lambda: _require_place(folder, config))
    pictures = [pool.records.images(index)[0] for index in range(len(pool.records))]
    indices = _new_and_distinct(pictures, pool.reader, config)
    with keeping(pool, indices, source, config) as kept:
        for rows in kept.answer_the_rest():
            if not all("confidence" in row for row in rows.values()):
                raise InputError("review ranks outputs by their probabilities, and this server gives no `logprobs`")

        def finish() -> None:
            if len(answered := dict(kept.predictions())) < len(indices):
                log.warning("%d page(s) have no answer; the warnings above say why", len(indices) - len(answered))
            order = sorted(answered, key=lambda index: least_confidence(answered[index]))
            _write(
                [Candidate(pictures[n], _place_of(pictures[n]) | pool.more_fields, answered[n]) for n in order],
                pool.target,
                folder,
                config,
            )

        ranks.on_main(finish)


def _require_place(folder: Path, config: ExtractionConfig) -> None:
    if is_run(folder):
        raise InputError(
            f"--save {folder} is a run, whose results must stay. Name another, such as {folder / 'review'}"
        )
    require_free(folder, [REVIEW_FILE, ACCEPTED_FILE])
    if config.accept_above is None and (folder / ACCEPTED_FILE).exists():
        raise InputError(
            f"{folder / ACCEPTED_FILE} may have pages that would now be put up too. "
            "Give --accept-above again, or name another --save"
        )


def _new_and_distinct(pictures: Sequence[Media], reader: Reader[Any], config: ExtractionConfig) -> list[int]:
    """Without what the run has trained on or held out, and without copies of evaluation images or of each other."""
    seen = seen_rows(config, reader, None)
    held_out = [rows_held_out_before(config, reader, seen, "keeping away from") if len(seen.held_out) else None]
    if len(seen.held_out) and not (held_out[0] or config.eval_data_path):
        raise InputError("the run's evaluation data has moved. Give it as --eval-data-path, to keep its copies out")
    held_out += [open_evaluation(config, reader)] if config.eval_data_path else []
    reserved = [each for records in filter(None, held_out) for n in range(len(records)) for each in records.images(n)]
    keys = [content_key([file_of(picture)], media_digest) for picture in (*pictures, *reserved)]
    is_known = np.isin(
        keys[: len(pictures)], np.concatenate([seen.trained, seen.held_out, np.array(keys[len(pictures) :], np.int64)])
    )

    everything = [*pictures, *reserved]
    images = find_groups(len(everything), lambda number: [everything[number]])
    group_of = dict(zip(images.rows.tolist(), images.groups.tolist(), strict=True))  # A blank page has none.
    taken = {group for row, group in group_of.items() if row >= len(pictures) or is_known[row]}
    indices = []
    for index in np.flatnonzero(~is_known).tolist():
        if (group := group_of.get(index, -1)) not in taken:
            indices.append(index)
            taken.add(group)
    log.info(
        "of %d page(s), %d are in the training or evaluation data already, and %d are near-duplicates",
        *(len(pictures), is_known.sum(), (~is_known).sum() - len(indices)),
    )
    if not indices:
        raise InputError("no page is left to review")
    return indices


def _place_of(media: Media) -> Row:
    file = file_of(media)
    assert isinstance(file, Path)
    return {"image": str(file.absolute())} | ({"page": media.number} if isinstance(media, DocumentPage) else {})


def _write(candidates: list[Candidate], target: str, folder: Path, config: ExtractionConfig) -> None:
    """The most doubtful come first."""
    shown, rest = candidates[: config.count], candidates[config.count :]
    texts = {REVIEW_FILE: review_page(shown, target, config)} if shown else {}
    if (least := config.accept_above) is not None:
        sure = [each for each in rest if least_confidence(each.prediction) >= max(least, np.finfo(float).tiny)]
        rows = (each.row | {target: each.prediction["prediction"], LABELLED_BY: MODEL} for each in sure)
        texts[ACCEPTED_FILE] = "".join(map(json_line, rows))
        log.info("%d of %d other page(s) are in %s, as model-labelled", len(sure), len(rest), folder / ACCEPTED_FILE)
    write_results(folder, texts)
    if shown:
        log.info("open %s in a browser. It has the %d most doubtful page(s)", folder / REVIEW_FILE, len(shown))
