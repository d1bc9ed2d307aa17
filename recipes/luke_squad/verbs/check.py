"""The `check` verb."""

from tunebook import InputError
from tunebook.data import check_records, collecting
from tunebook.sources import resolve_source

from ..config import Config
from ..data import Windows, open_splits, open_windows
from ..inputs.reader import open_unlabelled
from ..model.pretrained import describe_pretrained
from ..model.tiny import write_tiny


def run_check(config: Config) -> None:
    config, is_input = collecting(config), config.unlabelled or config.question or config.context
    if not (is_input or config.data_path or config.eval_data_path):
        raise InputError("check needs --data-path, --eval-data-path, or --question and --context")
    pretrained = describe_pretrained(config, resolve_source(config, write_tiny, weights=False))
    if is_input:
        check_records([Windows(open_unlabelled(config, pretrained.fit(config)), pretrained, config, training=False)])
    datasets = []
    if config.data_path and not is_input:
        datasets = [each for each in open_splits(config, pretrained) if each is not None]
    elif config.eval_data_path:
        datasets = [open_windows(config.eval_data_path, pretrained, config, training=False)]
    for dataset in datasets:
        dataset.log_long_answers(config.max_answer_length)
    if datasets:
        check_records(datasets)
