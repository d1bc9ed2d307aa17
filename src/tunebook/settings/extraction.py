"""The settings of a recipe that also gets fields out of documents, and has the verb `review`."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from tunebook.core.errors import InputError
from tunebook.core.files import read_json
from tunebook.core.model_files import ARGS_FILE
from tunebook.settings.marks import COMMON, FROM_DATA, READING, Affects, UsedBy
from tunebook.settings.rewards import RewardConfig

NO_SCHEMA = "none"
FIELD_PREFIX = "field."  # of each field's accuracy


@dataclass(frozen=True)
class ExtractionConfig(RewardConfig):
    GROUP = "fields and review", UsedBy("review"), Affects.JOB

    # A file's content takes the place of its name, so that a run records it.
    schema: Annotated[str | None, READING, Affects.INPUT, FROM_DATA] = None
    """Outputs follow this JSON schema: a file, a run that has one, or `none` (default: that of the JSON targets)."""
    doubt_below: Annotated[float, UsedBy("predict")] = 0.9
    """Mark a field as doubtful if its confidence is lower. A run's report has the thresholds for each error rate."""
    count: Annotated[int, COMMON] = 50
    """How many pages to put up for review."""
    accept_above: Annotated[float | None, COMMON] = None
    """Also write the outputs with at least this confidence as training rows, marked as model-labelled."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(0, "count")
        if not all(0 <= value <= 1 for value in (self.doubt_below, self.accept_above or 0)):
            raise InputError("--doubt-below and --accept-above take a confidence from 0 to 1")

    def with_method_defaults(self, given: Collection[str]) -> Self:
        config = super().with_method_defaults(given)
        if not self.schema or self.schema == NO_SCHEMA or self.schema.startswith("{"):
            return config
        if (path := Path(self.schema).expanduser()).is_file():
            return replace(config, schema=json.dumps(read_json(path), ensure_ascii=False))
        if not (
            recorded := (path / ARGS_FILE).is_file() and read_json(path / ARGS_FILE).get("settings", {}).get("schema")
        ):
            raise InputError(f"--schema {path} is neither a file nor a run with a schema")
        return replace(config, schema=str(recorded))

    def direction_of(self, score: str) -> Literal["min", "max"] | None:
        is_of_fields = f"/{FIELD_PREFIX}" in f"/{score}" or score.rpartition("/")[2] in ("valid_json", "field_f1")
        return "max" if is_of_fields else super().direction_of(score)

    @property
    def fields_schema(self) -> Mapping[str, Any] | None:
        return None if self.schema in (None, NO_SCHEMA) else _parsed(self.schema)


@lru_cache(maxsize=4)
def _parsed(text: str) -> Mapping[str, Any]:
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the schema is not valid JSON: {error}") from None
    if not (isinstance(schema, dict) and schema.get("type") == "object"):
        raise InputError('--schema takes a JSON schema with "type": "object", and not an example of an output')
    return schema
