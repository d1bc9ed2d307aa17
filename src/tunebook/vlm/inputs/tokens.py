"""Keeps users' text from being read as a model's control tokens."""

import re
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tunebook.core.errors import BadRow
from tunebook.data.check import SUPERVISED_MARKS
from tunebook.vlm.inputs.samples import TextSample

# A Unicode noncharacter. It marks where `encode` must start a new token.
BREAK = "\ufdd0"


class TextEncoder:
    """`shield` users' text, put it into a template, then `encode` the result.

    Control tokens that the template wrote become their ids. The same characters in users' text are spelled out.
    """

    def __init__(self, tokenizer: Any, control_tokens: Collection[str]) -> None:
        self.tokenizer = tokenizer
        self._control = re.compile("|".join(map(re.escape, sorted(control_tokens, key=len, reverse=True))))

    def shield(self, value: Any) -> Any:
        """Takes text, or lists and dicts of it."""
        if isinstance(value, dict):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.shield(item) for item in value]
        if not isinstance(value, str):
            return value
        if BREAK in value:
            raise BadRow("its text contains the noncharacter U+FDD0")
        return self._control.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)

    def encode(self, text: str) -> list[int]:
        backend = self.tokenizer.backend_tokenizer
        # A saved tokenizer may carry the truncation and padding of its last use.
        backend.no_truncation()
        backend.no_padding()
        return [token for piece in text.split(BREAK) for token in backend.encode(piece, add_special_tokens=False).ids]

    def encode_any(self, text: str) -> list[int]:
        """Text from anywhere, for a guess."""
        return self.encode(self.shield(text.replace(BREAK, "")))

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens stay: some models' markup is made of them."""
        return str(self.tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens=False))

    def show_supervised(self, sample: TextSample, image_token: str) -> str:
        """The sample's text with its targets marked, and each run of image tokens as a count."""
        text = ""
        pairs = zip(sample.input_ids.tolist(), sample.supervised.tolist(), strict=True)
        for supervised, run in groupby(pairs, key=lambda pair: pair[1]):
            decoded = self.decode([token for token, _ in run])
            text += decoded.join(SUPERVISED_MARKS) if supervised else decoded
        runs = f"(?:{re.escape(image_token)})+"
        text = re.sub(runs, lambda run: f"{image_token}x{len(run[0]) // len(image_token)}", text)
        if sample.rejected:
            return f"chosen:\n{text}\nrejected:\n{self.show_supervised(sample.rejected, image_token)}"
        return text


def byte_tokenizer(special_tokens: Sequence[str], markup_tokens: Sequence[str] = ()) -> Tokenizer:
    """One token per byte, so it covers any text. For tiny models; the special tokens get the first ids."""
    pieces = [*special_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in markup_tokens])
    return tokenizer
