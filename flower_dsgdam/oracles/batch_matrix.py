"""A batch as a matrix for each worker, dense or sparse, with the products of a linear model."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from flower_dsgdam.data import SparseDataset
from flower_dsgdam.data.dataset import DenseDataset, EncodedDataset


class BatchMatrix(Protocol):
    """A, of shape `[workers, rows, features]`."""

    def matvec(self, weights: Tensor) -> Tensor:
        """`w Aᵀ`, from `[workers, 1, features]` to `[workers, 1, rows]`."""

    def rmatvec(self, factors: Tensor) -> Tensor:
        """`r A`, from `[workers, 1, rows]` to `[workers, 1, features]`."""

    def compute_square_norms(self) -> Tensor:
        """Of each row, as `[workers, 1, rows]`."""


class _DenseMatrix(NamedTuple):
    matrix: Tensor

    def matvec(self, weights: Tensor) -> Tensor:
        return torch.bmm(weights, self.matrix.mT)

    def rmatvec(self, factors: Tensor) -> Tensor:
        return torch.bmm(factors, self.matrix)

    def compute_square_norms(self) -> Tensor:
        return self.matrix.square().sum(2).unsqueeze(1)


class _SparseMatrix:
    """Centering would make the matrix dense, so it is applied to the products."""

    def __init__(self, dataset: SparseDataset, indices: Tensor) -> None:
        self._worker_count, self._row_count = indices.shape
        self._shift = dataset.shift
        self._rows, self._columns, self._values = dataset.get_entries(indices.flatten())
        self._weight_indices = self._rows // self._row_count * len(self._shift) + self._columns

    def matvec(self, weights: Tensor) -> Tensor:
        products = weights.take(self._weight_indices) * self._values
        by_row = self._scatter_sum(self._rows, products, self._row_count)
        return by_row - (weights * self._shift).sum(2, keepdim=True)

    def rmatvec(self, factors: Tensor) -> Tensor:
        products = factors.take(self._rows) * self._values
        by_column = self._scatter_sum(self._weight_indices, products, len(self._shift))
        return by_column.addcmul_(factors.sum(2, keepdim=True), self._shift, value=-1)

    def compute_square_norms(self) -> Tensor:
        terms = self._values * (self._values - 2 * self._shift[self._columns])
        return self._scatter_sum(self._rows, terms, self._row_count) + self._shift.square().sum()

    def _scatter_sum(self, indices: Tensor, values: Tensor, size: int) -> Tensor:
        sums = values.new_zeros(self._worker_count * size).scatter_add_(0, indices, values)
        return sums.view(self._worker_count, 1, size)


def build_batch_matrix(dataset: EncodedDataset, indices: Tensor) -> BatchMatrix:
    if isinstance(dataset, SparseDataset):
        return _SparseMatrix(dataset, indices)
    return _DenseMatrix(dataset.get_batch(indices)[0].flatten(2))


def make_gather_fn(
    dataset: EncodedDataset, worker_count: int, batch_size: int
) -> Callable[[Tensor], BatchMatrix] | None:
    """`build_batch_matrix` into one reused buffer: allocation would cost more than the products."""
    if not isinstance(dataset, DenseDataset):
        return None
    features = dataset.tensors[0].flatten(1)
    buffer = features.new_empty(worker_count * batch_size, features.shape[1])
    matrix = _DenseMatrix(buffer.view(worker_count, batch_size, -1))

    def gather(indices: Tensor) -> BatchMatrix:
        torch.index_select(features, 0, indices.view(-1), out=buffer)
        return matrix

    return gather
