"""Encoded datasets: the interface between the data pipeline and training."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Batch = tuple[Tensor, ...]
"""`(inputs, targets)` for files; for a user's tensors, the same fields as the user passed."""

TargetType = Literal["binary", "class", "number", "either"]
"""The labels that a problem requires. `either` infers classes or numbers from the labels."""


class EncodedDataset(ABC):
    """A dataset with random access by row index."""

    targets: Tensor
    """Each row's int64 class index (1 is the positive class of two), or continuous target."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_batch(self, indices: Tensor, augmentation_seeds: Tensor | None = None) -> Batch:
        """The rows at `indices`, as dense tensors whose shapes start with `indices.shape`.

        `augmentation_seeds` has 62 random bits per index, as non-negative int64. It is the only
        source of randomness for augmentation; without it, images are not augmented.
        """


class DenseDataset(EncodedDataset):
    """Dense tensors with equal row counts. `targets` defaults to the last one."""

    def __init__(self, *tensors: Tensor, targets: Tensor | None = None) -> None:
        self.tensors = tensors
        self.targets = tensors[-1] if targets is None else targets

    def __len__(self) -> int:
        return len(self.tensors[0])

    def get_batch(self, indices: Tensor, augmentation_seeds: Tensor | None = None) -> Batch:
        flat_indices, shape = indices.reshape(-1), indices.shape
        return tuple(
            tensor.index_select(0, flat_indices).view(shape + tensor.shape[1:])
            for tensor in self.tensors
        )


@dataclass(frozen=True)
class Shards:
    """The concatenated rows of the local workers, and each worker's index range."""

    train: EncodedDataset
    train_ranges: dict[str, range]
    test: EncodedDataset | None
    test_ranges: dict[str, range] | None
    """None if every worker has the entire `test` set."""
