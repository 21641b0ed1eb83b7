"""Feature matrices, shared by LIBSVM files and tables: moments, and dense or sparse encoding."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from flower_dsgdam.data.dataset import Batch, DenseDataset, EncodedDataset
from flower_dsgdam.data.preprocessing.scaling import (
    HIGH_DIMENSION_THRESHOLD,
    FloatArray,
    Moments,
    Standardizer,
)
from flower_dsgdam.data.records import FeatureSchema, Subset

if TYPE_CHECKING:
    from scipy.sparse import csr_array

ALWAYS_DENSE_ELEMENTS = 2**25
"""A matrix with up to this many elements is dense at any density: dense steps are faster."""
MIN_DENSE_FRACTION = 1 / 8
CHUNK_ELEMENTS = 2**18
MIN_CHUNK_ROWS = 256
DENSE_CENTERING_THRESHOLD = 2.0
"""A mean of this many standard deviations implies that at least 80% of values are non-zero."""


class SparseDataset(EncodedDataset):
    """Compressed sparse rows. An encoded row is the sparse row minus `shift`."""

    def __init__(
        self, indptr: Tensor, indices: Tensor, values: Tensor, shift: Tensor, targets: Tensor
    ) -> None:
        self.indptr = indptr
        self.indices = indices
        self.values = values
        self.shift = shift
        self.targets = targets

    def __len__(self) -> int:
        return len(self.targets)

    def get_entries(self, row_indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The stored entries of these rows, as (index into `row_indices`, column, value)."""
        starts = self.indptr.index_select(0, row_indices)
        lengths = self.indptr.index_select(0, row_indices + 1) - starts
        row = torch.repeat_interleave(lengths)
        offsets = starts - (lengths.cumsum(0) - lengths)
        entries = torch.arange(len(row), device=row.device) + offsets.index_select(0, row)
        return (
            row,
            self.indices.index_select(0, entries).long(),
            self.values.index_select(0, entries),
        )

    def get_batch(self, indices: Tensor, augmentation_seeds: Tensor | None = None) -> Batch:
        flat_indices = indices.reshape(-1)
        row, column, value = self.get_entries(flat_indices)
        dense = (-self.shift).repeat(len(flat_indices), 1)
        dense[row, column] += value
        return dense.view(*indices.shape, len(self.shift)), self.targets[indices]


class MatrixSchema(FeatureSchema):
    """A schema whose input row is a vector."""

    @abstractmethod
    def build_matrix(self, subset: Subset[Any]) -> "csr_array":
        """The unscaled float64 values of `subset`, in new arrays, with NaN for missing values."""

    @abstractmethod
    def estimate_values_per_row(self, records: Any) -> float:
        """The approximate number of entries per row that `build_matrix` stores."""

    def compute_moments(self, subsets: Sequence[Subset[Any]], center: FloatArray | None) -> Moments:
        (feature_count,) = self.shape
        center = np.zeros(feature_count) if center is None else center
        missing_counts, stored_counts, sums, squares = np.zeros((4, feature_count))
        for chunk in self._iter_chunks(subsets):
            is_missing = np.isnan(chunk.data)
            columns = chunk.indices[~is_missing]
            deviations = chunk.data[~is_missing] - center[columns]
            np.add.at(missing_counts, chunk.indices[is_missing], 1.0)
            np.add.at(stored_counts, columns, 1.0)
            np.add.at(sums, columns, deviations)
            np.add.at(squares, columns, deviations**2)
        counts = sum(len(subset.rows) for subset in subsets) - missing_counts
        zero_counts = counts - stored_counts
        return Moments(counts, sums - zero_counts * center, squares + zero_counts * center**2)

    def count_nonzeros(self, subsets: Sequence[Subset[Any]]) -> FloatArray:
        (feature_count,) = self.shape
        if feature_count <= HIGH_DIMENSION_THRESHOLD:
            return np.zeros(0)
        counts = np.zeros(feature_count)
        for chunk in self._iter_chunks(subsets):
            np.add.at(counts, chunk.indices[np.abs(chunk.data) > 0], 1.0)
        return counts

    def encode(
        self,
        subsets: Sequence[Subset[Any]],
        targets: Tensor,
        scaling: Standardizer,
        dtype: torch.dtype,
    ) -> EncodedDataset:
        (feature_count,) = self.shape
        factor = scaling.factor if scaling.enabled else np.ones(feature_count)
        center = scaling.mean if scaling.enabled else np.zeros(feature_count)
        element_count = len(targets) * feature_count
        is_dense = element_count <= ALWAYS_DENSE_ELEMENTS or (
            sum(chunk.nnz for chunk in self._iter_chunks(subsets))
            >= MIN_DENSE_FRACTION * element_count
        )
        chunks = (_impute_mean(chunk, scaling.mean) for chunk in self._iter_chunks(subsets))
        if not is_dense:
            return _build_sparse_dataset(chunks, center, factor, targets, dtype)
        inputs = torch.empty(len(targets), feature_count, dtype=dtype, device=targets.device)
        row_offset, chunk_size = 0, max(1, CHUNK_ELEMENTS // feature_count)
        for chunk in chunks:
            for start in range(0, chunk.shape[0], chunk_size):
                values = (chunk[start : start + chunk_size].toarray() - center) * factor
                inputs[row_offset : row_offset + len(values)] = torch.from_numpy(values)
                row_offset += len(values)
        return DenseDataset(inputs, targets)

    def _iter_chunks(self, subsets: Sequence[Subset[Any]]) -> Iterator["csr_array"]:
        """Yield the matrices of `subsets` in chunks of rows, so that float64 copies stay small."""
        for records, rows in subsets:
            chunk_size = max(
                MIN_CHUNK_ROWS, int(CHUNK_ELEMENTS / (1 + self.estimate_values_per_row(records)))
            )
            for start in range(0, len(rows), chunk_size):
                yield self.build_matrix(Subset(records, rows[start : start + chunk_size]))


def _impute_mean(chunk: "csr_array", mean: FloatArray) -> "csr_array":
    is_missing = np.isnan(chunk.data)
    chunk.data[is_missing] = mean[chunk.indices[is_missing]]
    return chunk


def _build_sparse_dataset(
    chunks: Iterator["csr_array"],
    center: FloatArray,
    factor: FloatArray,
    targets: Tensor,
    dtype: torch.dtype,
) -> SparseDataset:
    from scipy.sparse import csr_array

    # Columns such as 1e9 ± 1 must be centered in float64. They are nearly dense anyway.
    needs_centering = np.abs(center * factor) > DENSE_CENTERING_THRESHOLD
    dense_center = csr_array(np.where(needs_centering, center, 0)[None])
    lengths, columns, values = [torch.zeros(1, dtype=torch.int64)], [], []
    for chunk in chunks:
        centered = chunk - dense_center[np.zeros(chunk.shape[0], np.int64)]
        lengths.append(torch.from_numpy(np.diff(centered.indptr)).long())
        columns.append(torch.from_numpy(centered.indices).int())
        values.append(torch.from_numpy(centered.data * factor[centered.indices]).to(dtype))
    return SparseDataset(
        torch.cat(lengths).cumsum(0).to(targets.device),
        torch.cat(columns).to(targets.device),
        torch.cat(values).to(targets.device),
        torch.from_numpy(np.where(needs_centering, 0, center * factor)).to(targets.device, dtype),
        targets,
    )
