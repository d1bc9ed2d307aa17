"""What a recipe's dataset must offer, and what it may."""

from typing import Any, Protocol, TypeVar, runtime_checkable

from tunebook.data.samples import DataSources, Sample
from tunebook.data.selection import Selection

S_co = TypeVar("S_co", bound=Sample, covariant=True)


class Dataset(Protocol[S_co]):
    fingerprint: str

    def __len__(self) -> int: ...

    def cost(self, index: int) -> int:
        """A cheap estimate of the sample's tokens."""

    def load(self, index: int, epoch: int) -> S_co:
        """The same arguments give the same sample. Raises `BadRow`, naming the file and the row."""


@runtime_checkable
class WithSources(Protocol):
    """It then takes --data-weights, and gets a loss and scores for each source."""

    sources: DataSources


@runtime_checkable
class WithRecords(Protocol):
    """A run then records which of these failed to load, and takes them back once they are mended."""

    records: Selection[Any] | None


@runtime_checkable
class WithPreprocessing(Protocol):
    """Its samples' costs are then cached."""

    preprocessing: object  # the settings that turn a file into pixels


def sources_of(dataset: Dataset[Any]) -> DataSources | None:
    return dataset.sources if isinstance(dataset, WithSources) else None


def records_of(dataset: Dataset[Any]) -> Selection[Any] | None:
    return dataset.records if isinstance(dataset, WithRecords) and isinstance(dataset.records, Selection) else None
