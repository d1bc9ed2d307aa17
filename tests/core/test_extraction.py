"""Schemas, confidences and the spreadsheet, without a model."""

import json
import math
import random
from dataclasses import replace

import jsonschema
import openpyxl
import pytest
from hypothesis import given, settings, strategies
from transformers import PreTrainedTokenizerFast

from tunebook import BadRow, ExtractionConfig, InputError
from tunebook.data.formats.json_text import as_json
from tunebook.extraction import as_learned, describe_fields
from tunebook.extraction.schema import fields_of, inferred, require_usable
from tunebook.extraction.sheet import write_sheet
from tunebook.extraction.values import object_in
from tunebook.vlm import byte_tokenizer
from tunebook.vlm.generation.grammar import Follower, Grammar
from tunebook.vlm.planning.workload import text_sample

TOKENIZER = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(["<end>"], ["<think>", "</think>"]))
RECEIPT = {"shop": {"name": "Tea"}, "code": "007", "total": 12.5, "items": [{"n": 1}]}
VALUES = strategies.recursive(
    strategies.booleans() | strategies.integers(-99, 99) | strategies.text('aé"\n\\', max_size=3),
    lambda inner: strategies.lists(inner, max_size=2) | strategies.dictionaries(strategies.sampled_from("abc"), inner),
    max_leaves=6,
)


def config_for(schema, **more):
    return ExtractionConfig(schema=json.dumps(schema), **more)


def follows(grammar, text):
    follower = Follower(grammar, text_sample(2))
    for token in TOKENIZER.encode(text + "<end>"):
        if not follower.allowed(len(TOKENIZER))[token]:
            return False
        follower.take(token)
    return True


@settings(max_examples=40)
@given(strategies.lists(strategies.dictionaries(strategies.sampled_from("abc"), VALUES), min_size=1, max_size=3))
def test_the_grammar_of_the_targets_allows_each_as_it_is_learned(targets):
    config = config_for(inferred(targets))
    grammar = Grammar(config.schema, TOKENIZER, [0])
    for target in targets:
        learned = as_learned(json.dumps(target, indent=1), config, training=True)
        assert json.loads(learned) == target and follows(grammar, learned)


def test_any_walk_through_the_grammar_ends_in_a_valid_object():
    schema, draw = inferred([RECEIPT, {"code": "1", "total": 2}]), random.Random(0)
    grammar, ends = Grammar(json.dumps(schema), TOKENIZER, [0]), TOKENIZER.encode('"}],</think>')
    for _ in range(30):
        follower, tokens = Follower(grammar, text_sample(2)), []
        while not (allowed := follower.allowed(len(TOKENIZER)))[0]:
            closing = [token for token in ends if allowed[token]] * 30
            follower.take(token := draw.choice([*allowed.nonzero()[0].tolist(), *closing]))
            tokens.append(token)
        jsonschema.validate(json.loads(TOKENIZER.decode(tokens).rpartition("</think>")[2]), schema)
    assert follows(grammar, '<think>{ hm</think>\n{"code": "", "total": 1}') and not follows(grammar, '{"code": ""}')


def test_targets_get_one_order_and_keep_their_numbers():
    config = config_for(inferred([{"b": "x", "c": 1.0}, {"a": True, "b": "y", "c": 2}]))
    assert (
        as_learned('{"c":12.50,"d":null,"b":"\\u00e9","a":false}', config, training=True)
        == '{"a": false, "b": "é", "c": 12.50}'
    )
    for target, message in {'{"b": 1, "c": 1}': r"\$\.b: 1 is not of type", "Total": "no JSON object"}.items():
        with pytest.raises(BadRow, match=message):
            as_learned(target, config, training=True)
    assert inferred([{f"word {n}": n} for n in range(40)]) == {"type": "object"}


def test_a_schema_may_refer_to_its_parts_but_to_no_url():
    shop = {"type": "object", "properties": {"name": {"type": "string"}, "city": {"type": ["string", "null"]}}}
    schema = {
        "type": "object",
        "properties": {"shop": {"$ref": "#/$defs/shop"}},
        "$defs": {"shop": shop | {"required": ["city"]}},
    }
    assert [(field.path, field.is_text) for field in fields_of(schema)] == [("shop.name", True), ("shop.city", True)]
    learned = as_learned('{"shop": {"name": "Tea"}}', config_for(schema), training=True)
    assert learned == '{"shop": {"name": "Tea", "city": null}}'
    with pytest.raises(InputError, match="cannot be held to this schema"):
        require_usable(config_for({"type": "object", "properties": {"a": {"$ref": "http://127.0.0.1:9/a.json"}}}))
    with pytest.raises(InputError, match="not an example"):
        require_usable(config_for(RECEIPT))


def test_a_fields_confidence_is_the_probability_of_its_own_tokens():
    tokens = ["hm</think>", '{"shop": {"name":', ' "T', 'ea"', '}, "total":', " 1", "2", "}"]
    probabilities = [0.1, 0.9, 0.5, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3]
    config, text = config_for(inferred([RECEIPT, {"total": 1}])), "".join(tokens[1:])
    row = describe_fields(text, True, config, tokens, [*map(math.log, probabilities)], "".join)
    assert row["confidences"] == pytest.approx({"shop.name": 0.4, "total": 0.12, "code": 0.63, "items": 0.63})
    assert describe_fields(text, False, config, tokens, probabilities, "".join)["values"] is None


def test_the_sheet_keeps_text_as_text_and_marks_doubts(tmp_path):
    config = replace(config_for(inferred([RECEIPT])), save=tmp_path)
    texts = ['=HYPERLINK("x")', "<r>a & b</r>"]
    outputs = [as_json(RECEIPT | {"shop": {"name": text}}).replace("12.5", "12.50") for text in texts]
    rows = [{"id": "=1", "prediction": text, "values": object_in(text), "reached_cap": False} for text in outputs]
    rows = [row | {"confidences": {"code": 0.5, "total": 0.95}} for row in rows]
    write_sheet(
        [*rows, {"id": "b", "prediction": outputs[0], "values": None, "reached_cap": True, "confidences": {}}], config
    )
    titles, first, second, failed = (sheet := openpyxl.load_workbook(tmp_path / "fields.xlsx")["fields"]).values
    assert titles == ("document", "check", "shop.name", "code", "total", "items") and second[2] == texts[1]
    assert first == ("=1", "code", texts[0], "007", 12.5, '[{"n": 1}]') and sheet["E2"].number_format == "0.00"
    assert (
        [cell.data_type for cell in sheet[2]] == [*"ssssns"] and failed[1] == "failed: cut off" and not any(failed[2:])
    )
    assert [cell.fill.fill_type for cell in sheet[2]][2:5] == [None, "solid", None]
