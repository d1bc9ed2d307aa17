"""The `check` verb."""

from collections.abc import Iterator

from tunebook import InputError
from tunebook.data import check_records, collecting, open_evaluation
from tunebook.sources import resolve_source
from tunebook.vlm import TextSample, with_room_for_answers

from ..config import Config
from ..data import Pages, open_splits
from ..inputs.reader import open_unlabelled, page_reader
from ..model.source import load_processor
from ..model.tiny import write_tiny


def run_check(config: Config) -> None:
    is_input = config.unlabelled or bool(config.images)
    if not (is_input or config.data_path or config.eval_data_path):
        raise InputError("check needs --data-path, --eval-data-path or --images")
    if is_input and config.eval_data_path:
        raise InputError("check takes the input of `predict` without --eval-data-path")
    config = collecting(config)
    processor = load_processor(config, resolve_source(config, write_tiny, weights=False))

    def warnings_of(dataset: Pages, sample: TextSample) -> Iterator[str]:
        if not dataset.training and sample.count - 1 > config.max_new_tokens:  # The end token is no part of the text.
            yield f"has a text of more tokens than --max-new-tokens {config.max_new_tokens}, so its output is cut"

    if config.data_path and not is_input:
        *both, config = open_splits(config, processor)
        datasets = [dataset for dataset in both if dataset is not None]
    else:
        records = open_unlabelled(config) if is_input else open_evaluation(config, page_reader(config))
        datasets = [Pages(records, processor, config, training=False)]
        config = with_room_for_answers(config, *datasets)
    check_records(datasets, warnings_of)
