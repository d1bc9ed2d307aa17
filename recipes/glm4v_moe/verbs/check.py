"""The `check` verb."""

from collections.abc import Iterator

from tunebook import InputError
from tunebook.data import check_records, collecting, open_evaluation
from tunebook.sources import resolve_source
from tunebook.vlm import TextSample, with_room_for_answers

from ..config import Config
from ..data import Conversations, load_processor, open_splits
from ..inputs.reader import make_reader, open_questions
from ..inputs.scoring import judge_of
from ..model.tiny import tiny_writer


def run_check(config: Config) -> None:
    is_unlabelled = config.unlabelled or config.question is not None or bool(config.images)
    if not (is_unlabelled or config.data_path or config.eval_data_path):
        raise InputError("check needs --data-path, --eval-data-path or --question")
    if is_unlabelled and config.eval_data_path:
        raise InputError("check takes either the input of predict, or --eval-data-path")
    config, source = collecting(config), resolve_source(config, tiny_writer(config), weights=False)
    if config.data_path and not is_unlabelled:
        *both, config = open_splits(config, source)
        datasets = [dataset for dataset in both if dataset is not None]
    else:
        records = open_questions(config) if is_unlabelled else open_evaluation(config, make_reader(config))
        datasets = [Conversations(records, load_processor(config, source), config, training=False)]
        config = with_room_for_answers(config, *datasets)

    def warnings_of(dataset: Conversations, sample: TextSample) -> Iterator[str]:
        answer_tokens = len(sample.input_ids) - sample.prompt_length
        if not (dataset.training or is_unlabelled) and answer_tokens > config.max_new_tokens:
            yield f"has an answer of more tokens than --max-new-tokens {config.max_new_tokens} lets the model write"

    for dataset in () if is_unlabelled else datasets:
        judge_of(dataset.records, config, dataset.chat).show_examples(training=dataset.training)
    check_records(datasets, warnings_of)
