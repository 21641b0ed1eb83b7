"""The interface of a data format: raw records, their summary, and the global feature schema."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flower_dsgdam.data.dataset import EncodedDataset
from flower_dsgdam.data.preprocessing.labels import Labels
from flower_dsgdam.data.preprocessing.scaling import FloatArray, Moments, Standardizer
from flower_dsgdam.errors import InputError
from flower_dsgdam.schema import Schema

IndexArray = NDArray[np.int64]

MAX_ABS_VALUE = 1e30
"""Larger values overflow float32 in the first product, and are codes rather than measurements."""

MAX_FEATURES = 2_000_000
"""Keeps the stored encoding within the 100 MB that safetensors allows for metadata."""


class DataFormat(StrEnum):
    """The values are stored in the encoding."""

    LIBSVM = "libsvm"
    TABLE = "table"
    IMAGES = "images"
    TENSORS = "tensors"


class SchemaSummary(Schema):
    """What a data source sends about its features. With no counts, duplicates have no effect.

    Sequences must be lists, so that a local summary equals its copy received as JSON.
    """

    def to_stored(self) -> dict[str, Any]:
        """Omits the fields that were not set."""
        return self.model_dump(by_alias=True, exclude_unset=True)


class RawDataset(ABC):
    """The rows of one file, or of a user's tensors, before encoding."""

    data_format: ClassVar[DataFormat]
    source_name: str
    """Identifies the data source in messages."""
    labels: Labels | None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def summarize_schema(self, rows: IndexArray) -> SchemaSummary:
        """The information about `rows` that `FeatureSchema.merge` needs."""

    def get_warnings(self, summary: Any) -> list[str]:
        """Warnings from reading the records and from inferring their `summary`."""
        return []

    def mask_rare_values(self, rows: IndexArray) -> Self:
        """These records without the values that a sum over `rows` would disclose."""
        return self


RawDatasetT = TypeVar("RawDatasetT", bound=RawDataset)


class Subset(NamedTuple, Generic[RawDatasetT]):
    """An ordered selection of rows of a raw dataset."""

    records: RawDatasetT
    rows: IndexArray

    @classmethod
    def from_all_rows(cls, records: RawDatasetT) -> "Subset[RawDatasetT]":
        return cls(records, np.arange(len(records)))


class FeatureSchema(Schema, ABC):
    """Maps the values of a record to a model's input."""

    summary_type: ClassVar[type[SchemaSummary]]

    @classmethod
    @abstractmethod
    def merge(cls, summaries: Mapping[str, Any]) -> tuple[Self, list[str]]:
        """The schema that fits every worker's summary (a `summary_type`), and any warnings."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one input row."""

    @abstractmethod
    def compute_moments(self, subsets: Sequence[Subset[Any]], center: FloatArray | None) -> Moments:
        """The moments of each feature or channel about `center`, which defaults to zero."""

    def count_nonzeros(self, subsets: Sequence[Subset[Any]]) -> FloatArray:
        """The non-zero count of each feature; empty unless rare features are downweighted."""
        return np.zeros(0)

    @abstractmethod
    def encode(
        self,
        subsets: Sequence[Subset[Any]],
        targets: Tensor,
        scaling: Standardizer,
        dtype: torch.dtype,
    ) -> EncodedDataset:
        """Encode and concatenate `subsets`, on the device of `targets`."""


ValueT = TypeVar("ValueT")


def require_equal(values_by_worker: Mapping[str, ValueT], description: str) -> ValueT:
    """Return the value that all workers have, or raise an error that names two that differ."""
    (first_worker, expected), *other_items = values_by_worker.items()
    for worker, actual in other_items:
        if actual != expected:
            raise InputError(
                f"The {description} is {expected} at {first_worker} but {actual} at {worker}; "
                "it must be the same for every worker."
            )
    return expected
