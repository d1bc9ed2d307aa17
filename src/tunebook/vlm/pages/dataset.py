"""What the verbs for pages need of a recipe's dataset."""

from collections.abc import Collection
from typing import Any, Protocol

from tunebook.data.samples import DataSources
from tunebook.data.selection import Selection
from tunebook.vlm.inputs.tokens import TextEncoder
from tunebook.vlm.passes import TextDataset


class PageDataset(TextDataset, Protocol):
    """It has a sample for each of its records, which are `Page`s."""

    records: Selection[Any]
    sources: DataSources
    training: bool
    stop_tokens: Collection[int]
    encoder: TextEncoder

    def decode(self, tokens: list[int]) -> str:
        """An output, with its markup."""

    def encode(self, text: str) -> list[int]:
        """Any text, as an output would spell it."""

    def request(self, index: int) -> dict[str, Any]:
        """For --server; see `chat_request`."""

    def answer_in(self, reply: str) -> str:
        """What `decode` would keep of a server's text."""
