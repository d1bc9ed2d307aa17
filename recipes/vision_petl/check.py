"""The `check` verb."""

from dataclasses import replace

from tunebook.core import InputError
from tunebook.core.data import check_records, collecting
from tunebook.core.sources import resolve_source

from .config import Config
from .data import Pictures, Preprocessor, open_held_out, open_splits
from .sheet import write_sheet
from .splits import choose_inputs
from .tiny import write_tiny


def run_check(config: Config) -> None:
    augment, is_input = config.augment, config.unlabelled or config.images
    config = replace(collecting(config), samples_per_class=None, augment=False)
    if not (is_input or config.data_path or config.eval_data_path):
        raise InputError("check needs --data-path, --eval-data-path or --images")
    preprocess = Preprocessor(config, resolve_source(config, write_tiny, weights=False))
    is_training = bool(config.data_path and not is_input)
    groups = [[Pictures(choose_inputs(config), [], preprocess)]] if is_input else []
    if is_training:
        groups.append([each for each in open_splits(config, preprocess) if each is not None])
    elif config.eval_data_path:
        groups.append([open_held_out(config, preprocess)])
    if config.save:
        write_sheet(groups[0][0], config, augment=augment and is_training)
    for datasets in groups:
        check_records(datasets)
