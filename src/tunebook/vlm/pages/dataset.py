"""What the verbs for pages need of a recipe's dataset."""

from collections.abc import Collection
from typing import Any, Protocol

from tunebook.data.samples import DataSources
from tunebook.data.selection import Selection
from tunebook.vlm.passes import TextDataset


class PageDataset(TextDataset, Protocol):
    """It has a sample for each of its records, which are `Page`s."""

    records: Selection[Any]
    sources: DataSources
    training: bool
    stop_tokens: Collection[int]

    def decode(self, tokens: list[int]) -> str:
        """An output, with its markup."""
