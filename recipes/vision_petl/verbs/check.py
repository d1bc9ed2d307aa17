"""The `check` verb."""

from dataclasses import replace

from tunebook import InputError
from tunebook.data import check_records, collecting
from tunebook.sources import resolve_source

from ..config import Config
from ..data import Images, Preprocessor, open_held_out, open_splits
from ..inputs.splits import choose_inputs
from ..model.backbone import own_classes
from ..model.loading import with_trained_view
from ..model.tiny import write_tiny
from .sheet import write_sheet


def run_check(config: Config) -> None:
    augment, is_input = config.augments, config.unlabelled or config.images
    config = replace(collecting(config), samples_per_class=None, augment=False)
    if not (is_input or config.data_path or config.eval_data_path):
        raise InputError("check needs --data-path, --eval-data-path or --images")
    source, is_training = resolve_source(config, write_tiny, weights=False), bool(config.data_path and not is_input)
    if not is_training and (source.tuning or own_classes(source.folder)):
        config = with_trained_view(config, source)
    preprocess = Preprocessor(config, source)
    groups = [[Images(choose_inputs(config), [], preprocess)]] if is_input else []
    if is_training:
        groups.append([each for each in open_splits(config, preprocess) if each is not None])
    elif config.eval_data_path:
        groups.append([open_held_out(config, preprocess)])
    if config.save:
        write_sheet(groups[0][0], config, augment=augment and is_training)
    for datasets in groups:
        check_records(datasets)
