"""A run's JSON schema: found in its targets, checked, and applied to their order."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from tunebook.core.errors import BadRow, InputError, first_few, log
from tunebook.data.formats.json_text import NULL, SEPARATORS, as_json
from tunebook.data.selection import Selection
from tunebook.extraction.values import object_in
from tunebook.settings.extraction import ExtractionConfig
from tunebook.sources.models import fetch_run_folder
from tunebook.sources.run_files import read_settings

C = TypeVar("C", bound=ExtractionConfig)
Schema = Mapping[str, Any]

KINDS = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
# An object's keys are data, and not names of fields, if it has so many and most come only once.
MOST_RARE_KEYS = 30
DEEPEST_REFERENCE = 10


class Field(NamedTuple):
    keys: tuple[str, ...]
    is_text: bool
    is_required: bool  # and never null

    @property
    def path(self) -> str:
        return ".".join(self.keys)


def with_schema(config: C, records: Selection[Any], reference_of: Callable[[Any], str | None]) -> C:
    """For training, unless a flag has decided: the schema of the targets, if all are JSON objects.

    Rows without any keep the schema of the loaded run.
    """
    if "schema" not in config.left_to_data or not len(records):
        return config
    objects, others = [], list[str]()
    for index in range(len(records)):
        if (reference := reference_of(records[index])) is None:
            recorded = (folder := fetch_run_folder(config)) and read_settings(folder).get("schema")
            return replace(config, schema=recorded if isinstance(recorded, str) else None)
        if (found := object_in(reference)) is not None:
            objects.append(found)
        elif len(others := [*others, records.where(index)]) > len(objects) + 2:
            return config
    if others:
        log.info("no schema is used, since some targets are no JSON object: %s", first_few(others, 3))
        return config
    schema = inferred(objects)
    log.info(
        "the targets are JSON, so outputs will have their fields: %s",
        first_few([f.path for f in fields_of(schema)], 20),
    )
    return replace(config, schema=json.dumps(schema, ensure_ascii=False))


def inferred(values: Sequence[Any]) -> Schema:
    """The narrowest in structure that all these follow. It allows any text and any number."""
    by_kind: dict[str, list[Any]] = {}
    for value in values:
        by_kind.setdefault(KINDS.get(type(value), "number"), []).append(value)
    options = [{"type": kind, **_details(kind, own)} for kind, own in by_kind.items()]
    return {"anyOf": options} if len(options) > 1 else options[0] if options else {}


def _details(kind: str, values: list[Any]) -> Schema:
    if kind == "array":
        return {"items": inferred([item for value in values for item in value])}
    if kind != "object":
        return {}
    values = [{key: item for key, item in value.items() if item is not None} for value in values]
    counts = Counter(key for value in values for key in value)
    if sum(count == 1 for count in counts.values()) > max(MOST_RARE_KEYS, len(counts) / 2) and len(values) > 1:
        return {}
    order: list[str] = []
    for keys in dict.fromkeys(map(tuple, values)):
        for before, key in zip([None, *keys], keys, strict=False):
            if key not in order:
                order.insert(0 if before is None else order.index(before) + 1, key)
    return {
        "properties": {key: inferred([value[key] for value in values if key in value]) for key in order},
        "required": [key for key in order if counts[key] == len(values)],
        "additionalProperties": False,
    }


@lru_cache(maxsize=4)
def grammar_of(schema: str) -> str:
    """For llguidance, in the spelling that is learned. A template may put white space around an answer."""
    from llguidance import LLMatcher

    spelling = dict(zip(("item_separator", "key_separator"), SEPARATORS, strict=True))
    options = {"x-guidance": spelling | {"whitespace_flexible": False, "coerce_one_of": True}}
    grammar = f"start: GAP? fields GAP?\nGAP: /[ \\n]{{1,2}}/\nfields: %json {json.dumps(json.loads(schema) | options)}"
    if fault := LLMatcher.validate_grammar(grammar):
        raise InputError(f"outputs cannot be held to this schema: {fault.splitlines()[0]:.300}")
    return grammar


@lru_cache(maxsize=4)
def _validator(schema: str) -> Any:
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(parsed := json.loads(schema))
    try:
        kind.check_schema(parsed)
    except jsonschema.SchemaError as error:
        raise InputError(f"the schema is not valid at {error.json_path}: {error.message:.300}") from None
    grammar_of(schema)
    return kind(parsed, registry=referencing.Registry())  # It then fetches no reference.


def require_usable(config: ExtractionConfig) -> None:
    if config.fields_schema:
        _validator(config.schema)


def fault_in(value: Any, config: ExtractionConfig) -> str | None:
    error = next(_validator(config.schema).iter_errors(value), None) if config.fields_schema else None
    return error and f"{error.json_path}: {error.message:.200}"


def as_learned(target: str, config: ExtractionConfig, *, training: bool) -> str:
    """For a reader: in the schema's order, and in one spelling. Only a training row must follow the schema."""
    if not (schema := config.fields_schema):
        return target
    if (value := object_in(target)) is None:
        raise BadRow("its target is no JSON object, which the schema asks for. `--schema none` does without one")
    written = as_json(_in_order(value, schema, schema))
    if training and (fault := fault_in(object_in(written), config)):
        raise BadRow(f"its target does not follow the schema at {fault}")
    return written


def _in_order(value: Any, schema: Any, root: Schema) -> Any:
    forms = [*_forms(schema, root)]
    if isinstance(value, list):
        items = {"anyOf": [form["items"] for form in forms if "items" in form]}
        return [_in_order(item, items, root) for item in value]
    if not isinstance(value, dict):
        return value
    properties = {key: own for form in forms for key, own in form.get("properties", {}).items()}
    required = {key for form in forms for key in form.get("required", ())}
    nulls = {key for key in required if value.get(key) is None and "null" in _kinds(properties.get(key), root)}
    return {
        key: NULL if key in nulls else _in_order(value[key], properties.get(key), root)
        for key in dict.fromkeys([*properties, *value])
        if key in value or key in nulls
    }


def _kinds(schema: Any, root: Schema) -> set[str]:
    kinds = set[str]()
    for form in _forms(schema, root):
        named = form.get("type", ())
        kinds.update([named] if isinstance(named, str) else named)
        kinds.update(KINDS.get(type(each), "number") for each in form.get("enum", ()))
    return kinds


def _forms(schema: Any, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """A schema, and those that it refers to or combines."""
    if isinstance(schema, Mapping) and depth < DEEPEST_REFERENCE:
        yield schema
        inner = [each for word in ("anyOf", "oneOf", "allOf") for each in schema.get(word, ())]
        if reference := schema.get("$ref"):
            section, _, name = reference.removeprefix("#/").partition("/")
            inner.append(root.get(section, {}).get(name))
        for each in inner:
            yield from _forms(each, root, depth + 1)


def fields_of(schema: Schema) -> list[Field]:
    def under(own: Any, keys: tuple[str, ...], is_required: bool) -> Iterator[Field]:
        forms, kinds = [*_forms(own, schema)], _kinds(own, schema)
        properties = {key: inner for form in forms for key, inner in form.get("properties", {}).items()}
        if properties and kinds <= {"object", "null"} and len(keys) < DEEPEST_REFERENCE:
            required = {key for form in forms for key in form.get("required", ())}
            for key, inner in properties.items():
                yield from under(inner, (*keys, key), is_required and key in required)
        elif keys:
            yield Field(keys, kinds - {"null"} == {"string"}, is_required and "null" not in kinds)

    return [*under(schema, (), True)]
