"""Settings such as a prompt, which rows may bring along. The model is then run with what its training rows had."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tunebook.data.reader import Reader
from tunebook.data.selection import Selection
from tunebook.data.survey import ANOTHER_VALUE
from tunebook.settings.common import Settings
from tunebook.settings.language import LanguageConfig
from tunebook.sources.stored_settings import with_rows_settings

T = TypeVar("T")
C = TypeVar("C", bound=LanguageConfig)


def rows_used(records: Selection[Any], config: Settings) -> dict[str, list[Any]]:
    """For `Run.describe`: by setting, its values, if no row took the default. Among several, a flag chooses."""

    def needs_choice(name: str, values: set[Any]) -> bool:
        are_limits = any(type(value) is int for value in values)  # A model that saw several sizes needs no certain one.
        return not are_limits and getattr(config, name) == getattr(type(config), name)

    return {
        name: [] if ANOTHER_VALUE in values else sorted(values)
        for name, values in _own_values(records).items()
        if len(values) == 1 or (values and needs_choice(name, values))
    }


def with_training_defaults(
    held_out: Selection[T], training: Selection[Any], config: C, make_reader: Callable[[C], Reader[T]]
) -> tuple[Selection[T], C]:
    """The held-out rows as `eval` will read them, and the config for that."""
    used = rows_used(training, config)
    used = {name: values for name, values in used.items() if getattr(config, name) not in values}
    config = with_rows_settings(config, used)
    for name in used.keys() - _own_values(held_out).keys():
        config.default_for_row(name)  # It raises now what it would at the first evaluation.
    return held_out.read_by(make_reader(config)) if used else held_out, config


def _own_values(records: Selection[Any]) -> dict[str, set[Any]]:
    """Of the settings for which none of these rows needs the default."""
    values, counts = defaultdict[str, set[Any]](set), Counter[str]()
    for share in records.shares:
        for (name, value), rows in share.file.survey.settings.items():
            if count := int(np.isin(rows, share.rows, kind="table").sum()):
                counts[name] += count
                values[name] |= {value} - {None}
    return {name: values[name] for name in values if counts[name] == len(records)}
