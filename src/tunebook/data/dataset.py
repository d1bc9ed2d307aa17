"""What a recipe's dataset must offer, and what it may."""

from collections.abc import Sequence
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


class GrowingCache(Protocol):
    """It is filled while the samples are used. A dataset may have one as `growing_cache`."""

    def look_up(self, samples: Sequence[Any]) -> None:
        """As they are loaded: gives the samples what it has for them."""

    def catch_up(self, samples: Sequence[Any]) -> None:
        """Before their step, with what the steps since their loading have added. Every rank must call this."""

    def write(self) -> None:
        """After the last step."""


def growing_cache_of(dataset: object) -> GrowingCache | None:
    return getattr(dataset, "growing_cache", None)


def sources_of(dataset: Dataset[Any]) -> DataSources | None:
    return dataset.sources if isinstance(dataset, WithSources) else None


def records_of(dataset: Dataset[Any]) -> Selection[Any] | None:
    return dataset.records if isinstance(dataset, WithRecords) and isinstance(dataset.records, Selection) else None
