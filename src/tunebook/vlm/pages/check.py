"""The `check` verb."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tunebook.core.errors import InputError
from tunebook.data.check import check_records, collecting
from tunebook.data.opening import open_evaluation
from tunebook.data.selection import Selection
from tunebook.settings.pages import PageConfig
from tunebook.vlm.inputs.lengths import with_room_for_answers
from tunebook.vlm.inputs.samples import TextSample
from tunebook.vlm.pages.dataset import PageDataset
from tunebook.vlm.pages.rows import PageFormat

C = TypeVar("C", bound=PageConfig)


def check_pages(
    form: PageFormat,
    config: C,
    open_splits: Callable[[C], tuple[PageDataset, PageDataset | None, C]],
    for_evaluation: Callable[[Selection[Any], C], PageDataset],
) -> None:
    is_input = config.unlabelled or bool(config.images)
    if not (is_input or config.data_path or config.eval_data_path):
        raise InputError("check needs --data-path, --eval-data-path or --images")
    if is_input and config.eval_data_path:
        raise InputError("check takes the input of `predict` without --eval-data-path")
    config = collecting(config)

    def warnings_of(dataset: PageDataset, sample: TextSample) -> Iterator[str]:
        # The stop token is no part of the text.
        if not dataset.training and len(sample.input_ids) - sample.prompt_length - 1 > config.max_new_tokens:
            yield f"has a text of more tokens than --max-new-tokens {config.max_new_tokens}, so its output is cut"

    if config.data_path and not is_input:
        *both, config = open_splits(config)
        datasets = [dataset for dataset in both if dataset is not None]
    else:
        records = form.open_unlabelled(config) if is_input else open_evaluation(config, form.reader(config))
        datasets = [for_evaluation(records, config)]
        config = with_room_for_answers(config, *datasets)
    for dataset in () if is_input else datasets:
        form.judge(dataset.records, config).show_examples(training=dataset.training)
    check_records(datasets, warnings_of)
