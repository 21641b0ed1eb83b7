"""A user's tensors and torch Datasets, which are not standardized."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from flower_dsgdam.data.dataset import Batch, DenseDataset, EncodedDataset
from flower_dsgdam.data.preprocessing.labels import Labels
from flower_dsgdam.data.preprocessing.scaling import FloatArray, Moments, Standardizer
from flower_dsgdam.data.records import (
    DataFormat,
    FeatureSchema,
    IndexArray,
    RawDataset,
    SchemaSummary,
    Subset,
    require_equal,
)
from flower_dsgdam.errors import InputError
from flower_dsgdam.schema import stored_as
from flower_dsgdam.seeding import fork_rng


class TensorSummary(SchemaSummary):
    shapes: Annotated[list[list[int]], stored_as("shapes")]
    encodes_labels: Annotated[bool, stored_as("relabeled")]


@dataclass(eq=False)
class TensorRecords(RawDataset):
    """Tensors with one row per record, or a Dataset whose items are such rows."""

    data_format = DataFormat.TENSORS
    source_name: str
    labels: Labels | None
    data: Batch | Dataset[Any]
    row_count: int
    shapes: list[list[int]]
    encodes_labels: bool
    """Whether class indices replace the last tensor."""
    class_count: int | None
    """Set if the last tensor is not replaced and already contains class indices."""

    def __len__(self) -> int:
        return self.row_count

    def summarize_schema(self, rows: IndexArray) -> TensorSummary:
        return TensorSummary(shapes=self.shapes, encodes_labels=self.encodes_labels)

    def get_item(self, row: int, seed: int) -> Batch:
        """One row. `seed` seeds a Dataset's random transforms."""
        if isinstance(self.data, tuple):
            return tuple(tensor[row] for tensor in self.data)
        return get_dataset_item(self.data, row, seed, self.source_name)


class LazyDataset(EncodedDataset):
    """Loads items from the user's Datasets on each `get_batch`."""

    def __init__(
        self,
        subsets: Sequence[Subset[TensorRecords]],
        targets: Tensor,
        encodes_labels: bool,
        dtype: torch.dtype,
    ) -> None:
        self._items = [(records, row) for records, rows in subsets for row in rows.tolist()]
        self.targets = targets
        self._encodes_labels = encodes_labels
        self._dtype = dtype

    def __len__(self) -> int:
        return len(self._items)

    def get_batch(self, indices: Tensor, augmentation_seeds: Tensor | None = None) -> Batch:
        selected = [self._items[index] for index in indices.reshape(-1).tolist()]
        seeds = (
            [row for _, row in selected]
            if augmentation_seeds is None
            else augmentation_seeds.reshape(-1).tolist()
        )
        with fork_rng(0):
            items = [
                records.get_item(row, seed)
                for (records, row), seed in zip(selected, seeds, strict=True)
            ]
        batch = tuple(
            _move_tensor(torch.stack(field), self.targets.device, self._dtype).unflatten(
                0, indices.shape
            )
            for field in zip(*items, strict=True)
        )
        return (*batch[:-1], self.targets[indices]) if self._encodes_labels else batch


class TensorSchema(FeatureSchema):
    """The row shape of each tensor."""

    summary_type = TensorSummary

    shapes: Annotated[tuple[tuple[int, ...], ...], stored_as("shapes")]
    encodes_labels: Annotated[bool, stored_as("relabeled")]

    @classmethod
    def merge(cls, summaries: Mapping[str, TensorSummary]) -> tuple[Self, list[str]]:
        shapes = {worker: summary.shapes for worker, summary in summaries.items()}
        flags = {worker: summary.encodes_labels for worker, summary in summaries.items()}
        return cls(
            shapes=tuple(map(tuple, require_equal(shapes, "row shape of each tensor"))),
            encodes_labels=require_equal(flags, "use of class labels"),
        ), []

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    def compute_moments(
        self, subsets: Sequence[Subset[TensorRecords]], center: FloatArray | None
    ) -> Moments:
        return Moments(*np.zeros((3, 0)))

    def encode(
        self,
        subsets: Sequence[Subset[TensorRecords]],
        targets: Tensor,
        scaling: Standardizer,
        dtype: torch.dtype,
    ) -> EncodedDataset:
        selected_tensors = []
        for records, rows in subsets:
            if (shapes := tuple(map(tuple, records.shapes))) != self.shapes:
                raise InputError(
                    f"The rows of {records.source_name} have the shapes {shapes}, but the model "
                    f"expects {self.shapes}; pass data with those shapes."
                )
            if isinstance(records.data, tuple):
                selected_tensors.append([tensor[torch.from_numpy(rows)] for tensor in records.data])
        if len(selected_tensors) < len(subsets):
            return LazyDataset(subsets, targets, self.encodes_labels, dtype)
        tensors = [
            _move_tensor(torch.cat(field), targets.device, dtype)
            for field in zip(*selected_tensors, strict=True)
        ]
        if self.encodes_labels:
            tensors[-1] = targets
        return DenseDataset(*tensors, targets=targets)


def get_dataset_item(dataset: Dataset[Any], row: int, seed: int, source_name: str) -> Batch:
    """Return `dataset[row]` as tensors. This seeds the global RNG, so call it in `fork_rng`."""
    torch.default_generator.manual_seed(seed)
    item = dataset[row]
    try:
        return tuple(map(torch.as_tensor, item if isinstance(item, tuple | list) else (item,)))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Item {row} of {source_name} cannot be converted to tensors ({error}); "
            "return a tuple of tensors or numbers from the Dataset, with ToTensor for images."
        ) from error


def _move_tensor(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)
