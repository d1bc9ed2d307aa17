"""Holds an output to a JSON schema, token by token. Reasoning before it is free."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np

from tunebook.extraction.schema import grammar_of
from tunebook.settings.extraction import ExtractionConfig
from tunebook.vlm.inputs.samples import TextSample

THOUGHT_MARKS = "<think>", "</think>"
PROMPT_END = 4  # tokens, in which a template opens or closes a thought for the answer


class Grammar:
    def __init__(self, schema: str, tokenizer: Any, stop_tokens: Collection[int]) -> None:
        from llguidance import LLMatcher, LLTokenizer

        vocabulary = LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=sorted(stop_tokens))
        self.start = LLMatcher(vocabulary, grammar_of(schema), log_level=0)
        self.opens, self.closes = map(tokenizer.backend_tokenizer.token_to_id, THOUGHT_MARKS)
        self.stop_tokens = [*stop_tokens]


_grammar = lru_cache(maxsize=4)(Grammar)


def grammar_for(dataset: Any, config: object) -> Grammar | None:
    """None without a schema. The dataset has an `encoder` and `stop_tokens`."""
    if not (isinstance(config, ExtractionConfig) and config.fields_schema):
        return None
    return _grammar(config.schema, dataset.encoder.tokenizer, frozenset(dataset.stop_tokens))


class Follower:
    """One output's place in the grammar."""

    def __init__(self, grammar: Grammar, sample: TextSample) -> None:
        self._grammar, self._matcher = grammar, grammar.start.deep_copy()
        end = sample.input_ids[: sample.prompt_length][-PROMPT_END:].tolist()
        self._may_think = None not in (grammar.opens, grammar.closes) and grammar.closes not in end
        self._is_thinking = self._may_think and grammar.opens in end

    def allowed(self, vocabulary: int) -> np.ndarray:
        allowed = np.full(vocabulary, self._is_thinking)
        if self._is_thinking:
            allowed[self._grammar.stop_tokens] = False
            return allowed
        known = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:vocabulary]
        allowed[: len(known)] = known > 0
        if self._may_think:
            allowed[self._grammar.opens] = True
        return allowed

    def take(self, token: int) -> None:
        if self._is_thinking:
            self._is_thinking = token != self._grammar.closes
        elif self._may_think and token == self._grammar.opens:
            self._is_thinking = True
        else:
            self._matcher.consume_token(token)
        self._may_think = False
